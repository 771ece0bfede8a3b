"""What setup.py and `make wheel` are made of. It is not installed."""
