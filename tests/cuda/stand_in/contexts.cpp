// The one question that torch puts to the driver itself. This file is linked into the simulated driver.
#include <cuda.h>

// The stand-in runtime has no contexts to create, so each device counts as having one.
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}
