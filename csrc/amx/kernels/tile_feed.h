// Supplies weight tiles, a pair of panels and one step at a time. Fetching runs ahead of decoding, and decoding
// ahead of use. Both move a quarter of a step at a time, between the tile products.
#pragma once

#include "amx/kernels/block_kernels.h"
#include "amx/kernels/scaled_sums.h"
#include "amx/kernels/walk.h"

namespace kt {
namespace {

// Of one panel's codes. The block formats share their tile kernels, so theirs is no constant.
template <class Format>
KT_INLINE int step_bytes(const Walk<2>& walk) {
  return std::is_same_v<Format, AnyBlockFormat> ? walk.block_bytes / kBlockSteps : kTileBytes / Format::kPairs;
}

// Brings codes from DRAM to L2, at an even pace over all the sweeps that use them.
template <class Format>
class Fetcher {
 public:
  Fetcher(Walk<2>& walk, int sweeps) : walk_(&walk), sweeps_(sweeps), wait_(sweeps) { enter_block(); }

  // Call once for each quarter of each step of each sweep.
  KT_INLINE void tick() {
    if (--wait_) return;
    wait_ = sweeps_;
    fetch_quarter();
  }

  KT_INLINE void fetch_quarter() {
    const int quarter_bytes = step_bytes<Format>(*walk_) / 4;
    for (int byte = 0; byte < quarter_bytes; byte += kLineBytes) {
      prefetch_to_l2(codes_ + byte);
      prefetch_to_l2(codes_ + byte + stride_);
    }
    codes_ += quarter_bytes;
    if (codes_ != end_) [[likely]]
      return;
    walk_->next();
    enter_block();
  }

 private:
  KT_INLINE void enter_block() {
    walk_->prefetch_scales();
    codes_ = walk_->codes, stride_ = walk_->stride;
    end_ = codes_ + walk_->depth / kStepDepth * step_bytes<Format>(*walk_);
  }

  Walk<2>* walk_;
  const uint8_t *codes_, *end_;
  size_t stride_;
  int sweeps_, wait_;
};

// Decoded steps. A slot holds the first panel's tile, then the second's.
struct Ring {
  static constexpr int kSlotBytes = 2 * kTileBytes;
  static constexpr int kMostSlots = sizeof(Workspace::decoded) / kSlotBytes;
  uint8_t *begin, *end;
  PairScales* scales;        // for each slot
  TileScales* block_scales;  // of a block format: for each panel of the block being decoded

  KT_INLINE uint8_t* after(uint8_t* slot) const { return slot + kSlotBytes == end ? begin : slot + kSlotBytes; }
  KT_INLINE PairScales& scales_of(const uint8_t* slot) const { return scales[size_t(slot - begin) / kSlotBytes]; }
};

// Past the end of its walk it decodes the last block again, into slots that nothing reads.
template <class Format>
class Decoder {
 public:
  Decoder(Walk<2>& walk, const Encoding& encoding, uint8_t* slot) : walk_(&walk), encoding_(&encoding), slot_(slot) {}

  KT_INLINE void decode_quarter(int quarter, const Ring& ring) {
    const int panel = quarter / 2;
    const uint8_t *codes = walk_->codes + panel * walk_->stride, *scales = walk_->scales + panel * walk_->scale_stride;
    U32* tile = reinterpret_cast<U32*>(slot_ + panel * kTileBytes);
    if constexpr (std::is_same_v<Format, AnyBlockFormat>) {
      const BlockKernels& kernels = kBlockKernels[encoding_->format];
      if (quarter % 2)
        kernels.tile(codes, scales, step_, ring.block_scales[panel], tile);
      else if (step_ == 0)
        kernels.tile_scales(codes, scales, walk_->depth, ring.block_scales[panel]);
    } else {
      Format::decode_half(*encoding_, codes + step_ * step_bytes<Format>(*walk_), scales, step_, quarter % 2, tile);
    }
    if constexpr (Format::kScalesSums)
      if (quarter % 2) ring.scales_of(slot_).panels[panel] = Format::sum_scale(*encoding_, scales, step_);
    if (quarter < 3) return;
    slot_ = ring.after(slot_);
    if (++step_ * kStepDepth < walk_->depth) return;
    step_ = 0;
    walk_->next();
  }

 private:
  Walk<2>* walk_;
  const Encoding* encoding_;
  uint8_t* slot_;
  int step_ = 0;
};

}  // namespace
}  // namespace kt
