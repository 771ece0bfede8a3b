// cpu/runtime.cpp needs nothing from here when it has OpenMP.
#pragma once
