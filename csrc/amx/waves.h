// Cuts a batch for the layers that keep a state, so that what passes from one of their steps to the next stays cached.
#pragma once

#include "amx/dense.h"

namespace kt {

constexpr int kWaveTokens = 256;

// A sequence's tokens in one wave.
struct Piece {
  int first_row, tokens, first_position, page;
  int place;  // among the wave's tokens
};

struct Wave {
  int tokens() const { return pieces.empty() ? 0 : pieces.back().place + pieces.back().tokens; }
  size_t row_at(int place) const {
    const Piece& piece = *--std::ranges::upper_bound(pieces, place, {}, &Piece::place);
    return piece.first_row + place - piece.place;
  }

  std::vector<Piece> pieces;
};

// `pages` has each span's page. Only a span that is longer than a wave is cut, so drafts stay with their token.
inline std::vector<Wave> cut_into_waves(std::span<const Span> spans, std::span<const int32_t> pages) {
  std::vector<Wave> waves;
  for (int i = 0; const auto [first_row, rows, length] : spans) {
    for (int done = 0; done < rows;) {
      const int needed = rows <= kWaveTokens ? rows : 1;
      if (waves.empty() || waves.back().tokens() + needed > kWaveTokens) waves.emplace_back();
      const int place = waves.back().tokens(), tokens = std::min(rows - done, kWaveTokens - place);
      waves.back().pieces.push_back({first_row + done, tokens, length - rows + done, pages[i], place});
      done += tokens;
    }
    ++i;
  }
  return waves;
}

}  // namespace kt
