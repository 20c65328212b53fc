// Compiled for plain x86-64, like everything outside kernels/, so that any CPU gets as far as the message.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "amx/kernel_set.h"
#include "amx/require.h"

namespace kt {

extern const KernelSet kernels_avx2, kernels_avx512, kernels_avx512_bf16, kernels_amx;
extern const KernelSet kernels_emulated_avx512, kernels_emulated_avx512_bf16, kernels_emulated_amx;

namespace {

// Each of these returns what is missing, or null.
#define KT_NEED(feature) \
  if (!__builtin_cpu_supports(feature)) return "this CPU lacks " feature

const char* lacks_avx2() {
  KT_NEED("avx2");
  KT_NEED("fma");
  return nullptr;
}

const char* lacks_avx512() {
  KT_NEED("avx512f");
  KT_NEED("avx512bw");
  KT_NEED("avx512dq");
  KT_NEED("avx512vl");
  KT_NEED("avx512vnni");
  return lacks_avx2();
}

const char* lacks_avx512_bf16() {
  KT_NEED("avx512bf16");
  KT_NEED("avx512vbmi");
  return lacks_avx512();
}

bool has_tiles() {
  constexpr unsigned kBf16AndTile = 1u << 22 | 1u << 24;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16AndTile) == kBf16AndTile;
}

const char* lacks_amx() {
  if (!has_tiles()) return "this CPU lacks amx_bf16";
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  if (!permitted) return "the kernel refused the use of AMX (it takes Linux 5.16 or later)";
  KT_NEED("avx512vbmi");
  return lacks_avx512();
}

struct Build {
  const KernelSet& kernels;
  const char* (*lacks)();
};

const Build kBuilds[] = {
    {kernels_amx, lacks_amx},
    {kernels_avx512_bf16, lacks_avx512_bf16},
    {kernels_avx512, lacks_avx512},
    {kernels_avx2, lacks_avx2},
#ifdef KT_EMULATED_KERNELS
    {kernels_emulated_amx, lacks_avx2},
    {kernels_emulated_avx512_bf16, lacks_avx2},
    {kernels_emulated_avx512, lacks_avx2},
#endif
};

}  // namespace

const KernelSet& choose_kernels(const std::string& isa) {
  KT_REQUIRE(!lacks_avx2(), std::string(lacks_avx2()) + "; the engine needs an x86-64 CPU with AVX2 and FMA");
  if (isa == "auto") return choose_kernels(!lacks_amx() ? "amx" : !lacks_avx512() ? "avx512" : "avx2");
  // The BF16 dot product doubles the FMA rate on AMD cores, and halves it on Intel's.
  if (isa == "avx512" && __builtin_cpu_is("amd") && !lacks_avx512_bf16()) return kernels_avx512_bf16;
  for (const Build& build : kBuilds) {
    if (isa != build.kernels.name) continue;
    KT_REQUIRE(!build.lacks(), "--isa " + isa + " cannot run: " + build.lacks() + ". Leave --isa out to use " +
                                   choose_kernels("auto").name);
    return build.kernels;
  }
  throw std::invalid_argument("--isa must be auto, avx2, avx512 or amx, not " + isa);
}

std::vector<std::string> runnable_kernels() {
  std::vector<std::string> names;
  for (const Build& build : kBuilds)
    if (!build.lacks()) names.push_back(build.kernels.name);
  return names;
}

std::string kernel_choice_note() {
  if (has_tiles() && lacks_amx()) return std::string("AMX is not used: ") + lacks_amx();
  if (__builtin_cpu_supports("avx512f") && lacks_avx512()) return std::string("AVX-512 is not used: ") + lacks_avx512();
  return "";
}

}  // namespace kt
