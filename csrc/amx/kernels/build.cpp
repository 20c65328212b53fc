// Compiled once for each instruction set. CMakeLists.txt names the build, its header and its features.
#include KT_ISA_HEADER

// The instruction set's header comes first: the kernels are written over what it defines.
#include "amx/kernels/product.h"
#include "amx/kernels/rows.h"
#include "amx/kernels/separate_gate_up.h"

namespace kt {

#ifdef KT_TILES
constexpr bool kHasTiles = true;
#else
constexpr bool kHasTiles = false;
#endif

extern const DenseKernels KT_DENSE_SYMBOL;
extern const KernelSet KT_SYMBOL{KT_NAME, kHasTiles, multiply, activate_sums, shrink, sum_rows, KT_DENSE_SYMBOL};

}  // namespace kt
