"""For `external_lib`: the worker is on a machine with no C++ compiler, as in a slim container."""

import torch._inductor.config

torch._inductor.config.cpp.cxx = ("/no/such/g++",)
