"""What the self-check, the benchmark and the tests share. Not a public interface."""
