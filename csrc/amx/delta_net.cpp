#include "amx/delta_net.h"

#include <algorithm>

#include "amx/scalars.h"

namespace kt {
namespace {

constexpr int kWaveTokens = 256;  // what passes from one step to the next stays in the cache
constexpr float kMinLogDecay = -30;

// A sequence's tokens in one wave.
struct Piece {
  int first_row, tokens, first_position, page;
  int place;  // among the wave's tokens
};

class Wave {
 public:
  Wave(Dense& dense, const DeltaNet& net, Strided<const float> x, std::span<const Piece> pieces)
      : dense_(dense), net_(net), x_(x), pieces_(pieces), tokens_(pieces.back().place + pieces.back().tokens) {
    const size_t key_floats = size_t(2) * net.key_heads * tokens_ * padded_head(net.key_dim);
    const size_t value_floats = size_t(net.value_heads) * tokens_ * padded_head(net.value_dim);
    keys_ = dense.scratch(key_floats + value_floats + size_t(2) * net.value_heads * tokens_);
    values_ = keys_ + key_floats, gates_ = values_ + value_floats;
  }

  void convolve() const {
    const int key_heads = net_.key_heads, channels = net_.channels();
    for_each_head(2 * key_heads + net_.value_heads, [&](const Piece& piece, int head) {
      const int value_head = head - 2 * key_heads;
      const bool is_value = value_head >= 0;
      const int channel = is_value ? 2 * key_heads * net_.key_dim + value_head * net_.value_dim : head * net_.key_dim;
      dense_.kernels().dense.convolve({.x = x_(piece.first_row) + channel,
                                       .taps = net_.taps + channel,
                                       .recent = net_.recent + size_t(piece.page) * net_.tap_count * channels + channel,
                                       .out = is_value ? values(piece, value_head) : keys(piece, head),
                                       .x_stride = x_.token_stride,
                                       .channels = channels,
                                       .tap_count = net_.tap_count,
                                       .first_position = piece.first_position,
                                       .tokens = piece.tokens,
                                       .width = is_value ? net_.value_dim : net_.key_dim,
                                       .length = is_value           ? 0
                                                 : head < key_heads ? 1 / std::sqrt(float(net_.key_dim))
                                                                    : 1});
      if (is_value) find_gates(piece, value_head);
    });
  }

  void advance_states() const {
    // With too few heads for the threads, each is cut along its columns. That changes no bit.
    const int heads = net_.value_heads, whole = pieces_.size() * heads, value_dim = net_.value_dim;
    const int wanted = ceil_div((tokens_ > int(pieces_.size()) ? 3 : 1) * dense_.pool().threads(0), whole);
    const int columns = std::min(kMaxStateColumns, padded_head(ceil_div(value_dim, wanted)));
    const int cuts = ceil_div(value_dim, columns);
    dense_.run(whole * cuts, [&](int task, uint8_t* scratch) {
      const Piece& piece = pieces_[task / cuts / heads];
      const int head = task / cuts % heads, key_head = head / (heads / net_.key_heads), column = task % cuts * columns;
      const size_t state = (size_t(piece.page) * heads + head) * net_.key_dim * value_dim;
      dense_.kernels().dense.delta_rule({.q = keys(piece, key_head),
                                         .k = keys(piece, net_.key_heads + key_head),
                                         .gates = gates(piece, head),
                                         .values = values(piece, head) + column,
                                         .state = net_.states + state + column,
                                         .tokens = piece.tokens,
                                         .key_dim = net_.key_dim,
                                         .value_dim = value_dim,
                                         .columns = std::min(columns, value_dim - column),
                                         .starts = piece.first_position == 0},
                                        scratch);
    });
  }

  void normalise(Bf16* out) const {
    const int dim = net_.value_dim, heads = net_.value_heads;
    dense_.for_each_token(tokens_, heads * dim, [&](int place) {
      const Piece& piece = *--std::ranges::upper_bound(pieces_, place, {}, &Piece::place);
      const size_t token = place - piece.place, row = piece.first_row + token;
      for (int head = 0; head < heads; ++head)
        dense_.kernels().dense.gated_norm(values(piece, head) + token * padded_head(dim),
                                          x_(row) + net_.channels() + head * dim, net_.sigmoid_gate, net_.norm,
                                          net_.eps, dim, out + (row * heads + head) * dim);
    });
  }

 private:
  float* keys(const Piece& piece, size_t head) const {
    return keys_ + (head * tokens_ + piece.place) * padded_head(net_.key_dim);
  }
  float* values(const Piece& piece, size_t head) const {
    return values_ + (head * tokens_ + piece.place) * padded_head(net_.value_dim);
  }
  float* gates(const Piece& piece, size_t head) const { return gates_ + (head * tokens_ + piece.place) * 2; }

  // In decode a task takes several heads, or handing it out would cost more than its work.
  template <class Function>
  void for_each_head(int heads, Function function) const {
    const int together = ceil_div(8 * int(pieces_.size()), tokens_), each = ceil_div(heads, together);
    dense_.run(pieces_.size() * each, [&](int task, uint8_t*) {
      for (int head = task % each * together; head < std::min(heads, (task % each + 1) * together); ++head)
        function(pieces_[task / each], head);
    });
  }

  void find_gates(const Piece& piece, int head) const {
    float* out = gates(piece, head);
    for (int token = 0; token < piece.tokens; ++token) {
      const float* a = x_(piece.first_row + token) + net_.channels() + net_.value_heads * net_.value_dim + head;
      *out++ = std::exp(std::max(-net_.rates[head] * softplus(*a + net_.biases[head]), kMinLogDecay));
      *out++ = logistic(a[net_.value_heads]);
    }
  }

  Dense& dense_;
  const DeltaNet& net_;
  const Strided<const float> x_;
  const std::span<const Piece> pieces_;
  const int tokens_;
  float *keys_, *values_, *gates_;  // [head][token][padded]; `keys_` has the queries' heads first
};

}  // namespace

void gated_delta_net(Dense& dense, const DeltaNet& net, Strided<const float> x, std::span<const Span> spans,
                     std::span<const int32_t> pages, Bf16* out) {
  std::vector<Piece> pieces;
  int taken = 0;
  for (size_t i = 0; i < spans.size(); ++i)
    for (int done = 0; done < spans[i].rows;) {
      const auto [first_row, rows, length] = spans[i];
      const int tokens = std::min(rows - done, kWaveTokens - taken);
      pieces.push_back({first_row + done, tokens, length - rows + done, pages[i], taken});
      done += tokens, taken += tokens;
      if (taken < kWaveTokens && i + 1 < spans.size()) continue;
      const Wave wave(dense, net, x, pieces);
      wave.convolve();
      wave.advance_states();
      wave.normalise(out);
      pieces.clear(), taken = 0;
    }
}

}  // namespace kt
