#include "amx/ngram_embedding.h"

#include "amx/scalars.h"

namespace kt {
namespace {

constexpr float kMinScore = 1e-6f;
constexpr int kTaskChannels = 256;
static_assert(kWaveTokens * kTaskChannels * sizeof(float) <= kScratchBytes);

void add_scaled(float* sums, const float* row, float factor, int width) {
  for (int i = 0; i < width; ++i) sums[i] += factor * row[i];
}

}  // namespace

void add_ngrams(Dense& dense, const NGramEmbedding& embedding, Strided<float> residual, const Bf16* queries,
                Strided<const float> projected, const Wave& wave) {
  const DenseKernels& kernels = dense.kernels().dense;
  const int hidden = embedding.hidden, channels = embedding.streams * hidden;
  float* inputs = dense.scratch(size_t(wave.tokens()) * channels);  // of the convolution
  dense.for_each_token(wave.tokens(), 4 * channels, [&](size_t place) {
    const size_t row = wave.row_at(place);
    const float* value = projected(row) + channels;
    for (int first = 0; first < channels; first += hidden) {
      float* own = inputs + place * channels + first;
      kernels.norm_row(projected(row) + first, embedding.key_norm + first, 1, embedding.eps, hidden, nullptr, own);
      const float score = kernels.dot_rows(own, queries + row * channels + first, hidden) / std::sqrt(float(hidden));
      const float gate = logistic(score ? std::copysign(std::sqrt(std::max(std::abs(score), kMinScore)), score) : 0);
      add_scaled(residual(row) + first, value, gate, hidden);
      // In the gated value's norm, the gate cancels but for its effect on epsilon.
      kernels.norm_row(value, embedding.conv_norm + first, 1, embedding.eps / (gate * gate), hidden, nullptr, own);
    }
  });

  const int cuts = ceil_div(channels, kTaskChannels);
  dense.run(wave.pieces.size() * cuts, [&](int task, uint8_t* scratch) {
    const Piece& piece = wave.pieces[task / cuts];
    const int first = task % cuts * kTaskChannels, width = std::min(kTaskChannels, channels - first);
    auto* out = reinterpret_cast<float*>(scratch);
    kernels.convolve({.x = inputs + size_t(piece.place) * channels + first,
                      .taps = embedding.taps + first,
                      .recent = embedding.recent + size_t(piece.page) * embedding.ring_places * channels + first,
                      .out = out,
                      .x_stride = channels,
                      .channels = channels,
                      .ring_places = embedding.ring_places,
                      .tap_count = embedding.tap_count,
                      .dilation = embedding.dilation,
                      .first_position = piece.first_position,
                      .tokens = piece.tokens,
                      .width = width,
                      .length = 0});
    for (int token = 0; token < piece.tokens; ++token)
      add_scaled(residual(piece.first_row + token) + first, out + token * padded_head(width), 1, width);
  });
}

}  // namespace kt
