// The binding of the heap as one translation unit, like core.cpp.
#include "python/heap.cpp"
#include "python/hold.cpp"
#include "python/module.cpp"
#include "python/pipe.cpp"
#include "python/scan.cpp"
#include "python/swap.cpp"
