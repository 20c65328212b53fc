#include "amx/arena.h"

#include <algorithm>

#include "amx/require.h"

namespace kt {
namespace {

constexpr uint64_t kMagic = 0x31'616e657261'746b;  // "ktarena1"; the digit is the layout's version

size_t arena_bytes(const ExpertLayout& layout) { return kPageBytes + layout.shape.layers * layout.layer_bytes; }

}  // namespace

Arena Arena::create(int empty_memfd, const ExpertLayout& layout) {
  Arena arena(Mapping::of_new_file(empty_memfd, arena_bytes(layout)), layout);
  new (&arena.header()) Header{kMagic, layout.shape, layout.encoding, 0, false, 0, {}};
  return arena;
}

Arena Arena::open(int fd) {
  Mapping mapping = Mapping::of_file(fd);
  const auto& header = *reinterpret_cast<const Header*>(mapping.data());
  KT_REQUIRE(mapping.size() >= kPageBytes && header.magic == kMagic, "this is not an expert arena of this version");
  const ExpertLayout layout(header.shape, header.encoding);
  KT_REQUIRE(mapping.size() == arena_bytes(layout), "the arena's size contradicts its header");
  return Arena(std::move(mapping), layout);
}

void Arena::bind_to_nodes(const std::vector<int>& node_of_pool) const {
  const int pools = node_of_pool.size();
  const auto start = [&](int pool) {
    return pool == pools ? layout_.layer_bytes : layout_.slices[layout_.first_slice(pool, pools)].offset;
  };
  for (int layer = 0; layer < layout_.shape.layers; ++layer)
    for (int pool = 0; pool < pools; ++pool)
      mapping_.bind_to_node(kPageBytes + layer * layout_.layer_bytes + start(pool), start(pool + 1) - start(pool),
                            node_of_pool[pool]);
}

void Arena::pack(int layer, int expert, const Source& gate, const Source& up, const Source& down) const {
  KT_REQUIRE(layer >= 0 && layer < layout_.shape.layers && expert >= 0 && expert < layout_.shape.experts,
             "no such layer or expert");
  for (int slice = 0; slice < layout_.slice_count; ++slice)
    pack_record(layout_.slices[slice], gate, up, down, weights() + layout_.record_offset(layer, expert, slice));
}

std::string_view Arena::note() const {
  return {header().note, std::min<size_t>(header().note_bytes, sizeof header().note)};
}

void Arena::commit(std::string_view note) const {
  KT_REQUIRE(note.size() <= sizeof header().note, "the arena's note is too long");
  header().note_bytes = note.copy(header().note, note.size());
  ++header().weight_version;
  header().whole = true;
}

}  // namespace kt
