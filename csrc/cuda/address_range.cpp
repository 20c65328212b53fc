#include "cuda/address_range.h"

#include <cuda.h>
#include <dlfcn.h>

#include "cuda/check.h"

// The driver is looked up, not linked, so that the module builds and imports on a machine without one.
#define DRIVER(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

namespace kt {
namespace {

void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return dlsym(library, name);
}

void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = "unknown error";
  DRIVER(cuGetErrorString)(result, &cause);
  throw std::runtime_error(std::string(what) + ": " + cause);
}

}  // namespace

AddressRange::AddressRange(int device, size_t bytes, size_t piece_bytes)
    : device_(device), size_(bytes), piece_bytes_(piece_bytes) {
  if (!bytes || !piece_bytes) throw std::invalid_argument("an address range and its pieces cannot be empty");
  kt::check(cudaInitDevice(device, 0, 0), "opening the GPU");
  check(DRIVER(cuMemAddressReserve)(&address_, in_pieces(bytes), 0, 0, 0), "reserving GPU addresses");
}

AddressRange::~AddressRange() {
  // Like cudaFree, it lets queued work end first.
  int current;
  cudaGetDevice(&current);
  cudaSetDevice(device_);
  cudaDeviceSynchronize();
  unmap_down_to(0);
  DRIVER(cuMemAddressFree)(address_, in_pieces(size_));
  cudaSetDevice(current);
}

void AddressRange::resize(size_t bytes) {
  if (bytes > size_) throw std::invalid_argument("the address range holds " + std::to_string(size_) + " bytes");
  const size_t before = mapped_, wanted = in_pieces(bytes);
  if (wanted <= before) return unmap_down_to(wanted);
  try {
    map_up_to(wanted);
  } catch (...) {
    unmap_down_to(before);
    throw;
  }
}

void AddressRange::map_up_to(size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_;
  const size_t first = mapped_;
  for (; mapped_ < bytes; mapped_ += piece_bytes_) {
    CUmemGenericAllocationHandle piece;
    check(DRIVER(cuMemCreate)(&piece, piece_bytes_, &properties, 0), "taking GPU memory");
    const CUresult result = DRIVER(cuMemMap)(address_ + mapped_, piece_bytes_, 0, piece, 0);
    DRIVER(cuMemRelease)(piece);  // the mapping now holds the memory
    check(result, "mapping GPU memory");
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(DRIVER(cuMemSetAccess)(address_ + first, bytes - first, &access, 1), "mapping GPU memory");
}

void AddressRange::unmap_down_to(size_t bytes) {
  for (; mapped_ > bytes; mapped_ -= piece_bytes_) DRIVER(cuMemUnmap)(address_ + mapped_ - piece_bytes_, piece_bytes_);
}

}  // namespace kt
