// Compiled as build.cpp is, but apart from it, since the products take long to compile.
#include KT_ISA_HEADER

// The instruction set's header comes first: the kernels are written over what it defines.
#include "amx/kernels/attention.h"
#include "amx/kernels/delta_net.h"
#include "amx/kernels/dense_rows.h"
#include "amx/kernels/mla.h"
#include "amx/kernels/sparse.h"

namespace kt {

extern const DenseKernels KT_DENSE_SYMBOL{add_norm,    norm_row,       dot_rows,    round_row,     activate_row,
                                          gated_mean,  attend,         convolve,    delta_rule,    gated_norm,
                                          read_latent, attend_latents, join_shares, score_entries, attend_blocks};

}  // namespace kt
