#include "amx/delta_net.h"

#include <algorithm>

#include "amx/scalars.h"

namespace kt {
namespace {

constexpr float kMinLogDecay = -30;

// One wave's way through the layer.
class Steps {
 public:
  Steps(Dense& dense, const DeltaNet& net, Strided<const float> x, const Wave& wave)
      : dense_(dense), net_(net), x_(x), wave_(wave), tokens_(wave.tokens()) {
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
      dense_.kernels().dense.convolve(
          {.x = x_(piece.first_row) + channel,
           .taps = net_.taps + channel,
           .recent = net_.recent + size_t(piece.page) * net_.ring_places() * channels + channel,
           .out = is_value ? values(piece.place, value_head) : keys(piece.place, head),
           .x_stride = x_.token_stride,
           .channels = channels,
           .ring_places = net_.ring_places(),
           .tap_count = net_.tap_count,
           .dilation = 1,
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
    const int heads = net_.value_heads, whole = wave_.pieces.size() * heads, value_dim = net_.value_dim;
    const int wanted = ceil_div((tokens_ > int(wave_.pieces.size()) ? 3 : 1) * dense_.pool().threads(0), whole);
    const int columns = std::min(kMaxStateColumns, padded_head(ceil_div(value_dim, wanted)));
    const int cuts = ceil_div(value_dim, columns);
    dense_.run(whole * cuts, [&](int task, uint8_t* scratch) {
      const Piece& piece = wave_.pieces[task / cuts / heads];
      const int head = task / cuts % heads, key_head = head / (heads / net_.key_heads), column = task % cuts * columns;
      const size_t state = (size_t(piece.page) * heads + head) * net_.key_dim * value_dim;
      dense_.kernels().dense.delta_rule({.q = keys(piece.place, key_head),
                                         .k = keys(piece.place, net_.key_heads + key_head),
                                         .gates = gates(piece.place, head),
                                         .values = values(piece.place, head) + column,
                                         .state = net_.states + state + column,
                                         .updates = net_.update(piece.page, 0, head),
                                         .update_stride = heads * net_.update_width(),
                                         .accepted = accepted(piece),
                                         .tokens = piece.tokens,
                                         .drafts = net_.drafts,
                                         .key_dim = net_.key_dim,
                                         .value_dim = value_dim,
                                         .first_column = column,
                                         .columns = std::min(columns, value_dim - column),
                                         .starts = piece.first_position == 0},
                                        scratch);
    });
  }

  // The tasks of a head share these parts of its updates, so they are written once all have read the old ones.
  void finish_updates() const {
    const int heads = net_.value_heads, key_heads = net_.key_heads;
    for (const Piece& piece : wave_.pieces) net_.held(piece.page) = piece.first_position + piece.tokens - net_.drafts;
    if (!net_.drafts) return;
    dense_.for_each_token(wave_.pieces.size(), net_.drafts * heads * net_.key_dim, [&](int number) {
      const Piece& piece = wave_.pieces[number];
      for (int draft = 0; draft < net_.drafts; ++draft)
        for (int head = 0, place = piece.place + 1 + draft; head < heads; ++head) {
          float* update = net_.update(piece.page, draft, head);
          std::copy_n(keys(place, key_heads + head / (heads / key_heads)), net_.key_dim, update);
          update[net_.key_dim + net_.value_dim] = *gates(place, head);
        }
    });
  }

  void normalise(Bf16* out) const {
    const int dim = net_.value_dim, heads = net_.value_heads;
    dense_.for_each_token(tokens_, heads * dim, [&](int place) {
      const size_t row = wave_.row_at(place);
      for (int head = 0; head < heads; ++head)
        dense_.kernels().dense.gated_norm(values(place, head), x_(row) + net_.channels() + head * dim,
                                          net_.sigmoid_gate, net_.norm, net_.eps, dim,
                                          out + (row * heads + head) * dim);
    });
  }

 private:
  float* keys(int place, size_t head) const { return keys_ + (head * tokens_ + place) * padded_head(net_.key_dim); }
  float* values(int place, size_t head) const {
    return values_ + (head * tokens_ + place) * padded_head(net_.value_dim);
  }
  float* gates(int place, size_t head) const { return gates_ + (head * tokens_ + place) * 2; }

  // The drafts of the sequence's last batch that lie before this piece.
  int accepted(const Piece& piece) const {
    int count = 0;
    while (piece.first_position && count < net_.max_drafts && net_.held(piece.page) + count < piece.first_position)
      ++count;
    return count;
  }

  // In decode a task takes several heads, or handing it out would cost more than its work.
  template <class Function>
  void for_each_head(int heads, Function function) const {
    const int together = ceil_div(8 * int(wave_.pieces.size()), tokens_), each = ceil_div(heads, together);
    dense_.run(wave_.pieces.size() * each, [&](int task, uint8_t*) {
      for (int head = task % each * together; head < std::min(heads, (task % each + 1) * together); ++head)
        function(wave_.pieces[task / each], head);
    });
  }

  void find_gates(const Piece& piece, int head) const {
    float* out = gates(piece.place, head);
    for (int token = 0; token < piece.tokens; ++token) {
      const float* a = x_(piece.first_row + token) + net_.channels() + net_.value_heads * net_.value_dim + head;
      *out++ = std::exp(std::max(-net_.rates[head] * softplus(*a + net_.biases[head]), kMinLogDecay));
      *out++ = logistic(a[net_.value_heads]);
    }
  }

  Dense& dense_;
  const DeltaNet& net_;
  const Strided<const float> x_;
  const Wave& wave_;
  const int tokens_;
  float *keys_, *values_, *gates_;  // [head][token][padded]; `keys_` has the queries' heads first
};

}  // namespace

void gated_delta_net(Dense& dense, const DeltaNet& net, Strided<const float> x, const Wave& wave, Bf16* out) {
  const Steps steps(dense, net, x, wave);
  steps.convolve();
  steps.advance_states();
  if (net.updates) steps.finish_updates();
  steps.normalise(out);
}

}  // namespace kt
