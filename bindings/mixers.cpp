// GatedDeltaNet, the n-gram embedding and MLA.
#include "amx/delta_net.h"
#include "amx/mla.h"
#include "amx/ngram_embedding.h"
#include "dense.h"

namespace kt {
namespace {

// A sequence's state is in its first page.
std::vector<Wave> waves_of(const py::array& spans, const py::array& page_table, int tokens, int pages) {
  const std::span sequences = spans_of(spans, tokens);
  const auto table = strided<const int32_t>(page_table, "page_table", {std::ssize(sequences), page_table.shape(1)});
  std::vector<int32_t> own;
  for (size_t i = 0; i < sequences.size(); ++i) {
    require_pages({table(i), size_t(page_table.shape(1))}, 1, pages);
    own.push_back(*table(i));
  }
  return cut_into_waves(sequences, own);
}

Bf16s checked_delta_net(Dense& dense, py::array x, py::array taps, py::array rates, py::array biases, py::array norm,
                        float eps, bool sigmoid_gate, py::array spans, py::array page_table, py::array recent,
                        py::array states, Optional updates, int drafts) {
  const int pages = states.shape(0), heads = states.shape(1), key_dim = states.shape(2), value_dim = states.shape(3);
  const int tokens = x.shape(0), tap_count = taps.shape(0), channels = taps.shape(1), width = heads * value_dim;
  KT_REQUIRE(key_dim > 0 && key_dim <= kMaxStateRows,
             "the CPU runner needs GatedDeltaNet's keys to have 1 to 2048 dims");
  const int key_heads = (channels - width) / (2 * key_dim);
  KT_REQUIRE(tap_count > 0 && width > 0 && key_heads > 0 && heads % key_heads == 0 &&
                 channels == 2 * key_heads * key_dim + width,
             "taps must have a channel for each dim of q, k and v, and the key heads must divide the value heads");
  const int max_drafts = updates ? updates->shape(1) : 0;
  KT_REQUIRE(drafts >= 0 && drafts <= max_drafts && drafts < kWaveTokens && (max_drafts || !updates),
             "updates must have room for the drafts");
  for (const Span& span : spans_of(spans, tokens))
    KT_REQUIRE(!drafts || span.rows == 1 + drafts, "each span must have one token and the drafts");
  const DeltaNet net{key_heads,
                     key_dim,
                     heads,
                     value_dim,
                     tap_count,
                     view<const float>(taps, "taps", {tap_count, channels}),
                     view<const float>(rates, "rates", {heads}),
                     view<const float>(biases, "biases", {heads}),
                     view<const float>(norm, "norm", {value_dim}),
                     eps,
                     sigmoid_gate,
                     view<float>(recent, "recent", {pages, tap_count + max_drafts, channels}),
                     view<float>(states, "states", {pages, heads, key_dim, value_dim}),
                     view<float>(updates, "updates", {pages, max_drafts, heads, key_dim + value_dim + kUpdateTail}),
                     max_drafts,
                     drafts};
  const auto rows = strided<const float>(x, "x", {tokens, channels + width + 2 * heads});
  const std::vector<Wave> waves = waves_of(spans, page_table, tokens, pages);
  Bf16s out({tokens, width});
  unlocked([&] {
    for (const Wave& wave : waves) gated_delta_net(dense, net, rows, wave, data_of(out));
  });
  return out;
}

void checked_ngrams(Dense& dense, py::array residual, py::array queries, py::array projected, py::array key_norm,
                    py::array conv_norm, py::array taps, int dilation, float eps, py::array spans, py::array page_table,
                    py::array recent) {
  const int tokens = residual.shape(0), streams = key_norm.shape(0), hidden = key_norm.shape(1);
  const int pages = recent.shape(0), tap_count = taps.shape(0), channels = streams * hidden;
  KT_REQUIRE(tap_count > 0 && dilation > 0, "the convolution needs a tap, and a positive dilation");
  const int places = recent.shape(1);
  KT_REQUIRE(places > int64_t(tap_count - 1) * dilation,
             "recent must have a place for each position that is convolved");
  const NGramEmbedding embedding{streams,
                                 hidden,
                                 tap_count,
                                 dilation,
                                 places,
                                 view<const float>(key_norm, "key_norm", {streams, hidden}),
                                 view<const float>(conv_norm, "conv_norm", {streams, hidden}),
                                 view<const float>(taps, "taps", {tap_count, channels}),
                                 eps,
                                 view<float>(recent, "recent", {pages, places, channels})};
  const auto sums = strided<float>(residual, "residual", {tokens, channels});
  const auto* normed = view<const Bf16>(queries, "queries", {tokens, channels});
  const auto rows = strided<const float>(projected, "projected", {tokens, channels + hidden});
  const std::vector<Wave> waves = waves_of(spans, page_table, tokens, pages);
  unlocked([&] {
    for (const Wave& wave : waves) add_ngrams(dense, embedding, sums, normed, rows, wave);
  });
}

// FP8 arrives as bytes, so the last size of its entries is twice their words.
LatentCache latent_cache(const py::array& entries, const py::array& norm) {
  const bool is_fp8 = entries.itemsize() == 1;
  const int pages = entries.shape(0), rank = norm.shape(0), words = entries.shape(2) / (is_fp8 ? 2 : 1);
  const int rope = words - (is_fp8 ? rank / 2 : rank);
  KT_REQUIRE(rank > 0 && rope >= 0 && rope % 2 == 0 && !(is_fp8 && rank % 2),
             "entries must hold a latent as long as norm, and then whole pairs");
  KT_REQUIRE(rank + rope <= kMaxLatentDims, "the CPU runner needs MLA's latent and key to have at most 1024 dims");
  auto* data = is_fp8 ? reinterpret_cast<uint16_t*>(view<uint8_t>(entries, "entries", {pages, kPageTokens, 2 * words}))
                      : view<Bf16>(entries, "entries", {pages, kPageTokens, words});
  return {data, view<const float>(norm, "norm", {rank}), rank, rope, is_fp8};
}

const int32_t* pages_of(const py::array& pages, int64_t length, const py::array& entries) {
  const std::span row(view<const int32_t>(pages, "pages", {pages.shape(0)}), pages.shape(0));
  require_pages(row, length, entries.shape(0));
  return row.data();
}

LatentQueries queries_of(const py::array& q, const py::array& cos_sin, float scale, const LatentCache& cache) {
  const int tokens = q.shape(0), heads = q.shape(1), dims = q.shape(2);
  KT_REQUIRE(heads > 0 && dims >= cache.rope, "q must have heads that end with the rotated dims");
  return {strided<const float>(q, "q", {tokens, heads, dims}),
          view<const float>(cos_sin, "cos_sin", {tokens, cache.rope}), heads, dims - cache.rope, scale};
}

void checked_cache(Dense& dense, py::array x, float eps, py::array cos_sin, py::array slots, py::array entries,
                   py::array norm) {
  const LatentCache cache = latent_cache(entries, norm);
  const int tokens = x.shape(0);
  const auto rows = strided<const float>(x, "x", {tokens, cache.rank + cache.rope});
  const auto* angles = view<const float>(cos_sin, "cos_sin", {tokens, cache.rope});
  const std::span places = slots_of(slots, tokens, entries.shape(0));
  unlocked([&] { cache_latents(dense, rows, eps, angles, places, cache); });
}

Floats checked_read(Dense& dense, py::array pages, int first, int count, py::array entries, py::array norm) {
  const LatentCache cache = latent_cache(entries, norm);
  KT_REQUIRE(first >= 0 && count >= 0, "positions must not be negative");
  const int32_t* row = pages_of(pages, int64_t(first) + count, entries);
  Floats out({count, cache.rank});
  unlocked([&] { read_latents(dense, cache, row, first, count, out.mutable_data()); });
  return out;
}

void checked_absorbed(Dense& dense, py::array q, py::array cos_sin, float scale, py::array latents, py::array spans,
                      py::array page_table, py::array entries, py::array norm) {
  const LatentCache cache = latent_cache(entries, norm);
  const LatentQueries queries = queries_of(q, cos_sin, scale, cache);
  auto* absorbed = view<float>(latents, "latents", {q.shape(0), queries.heads, cache.rank});
  const std::span sequences = spans_of(spans, q.shape(0));
  const auto table = table_of(page_table, sequences, entries.shape(0));
  unlocked([&] { attend_absorbed(dense, queries, sequences, table, cache, absorbed); });
}

void checked_expanded(Dense& dense, py::array q, py::array cos_sin, float scale, py::array made, int first, int length,
                      py::array pages, py::array entries, py::array norm, py::array shares, py::array out) {
  const LatentCache cache = latent_cache(entries, norm);
  const LatentQueries queries = queries_of(q, cos_sin, scale, cache);
  const int tokens = q.shape(0), heads = queries.heads, count = made.shape(0), value = out.shape(2);
  KT_REQUIRE(queries.nope + cache.rope + value <= kMaxLatentDims,
             "the CPU runner needs MLA's key and value to have at most 1024 dims");
  KT_REQUIRE(tokens > 0 && tokens <= length && first >= 0 && count > 0 && count <= length - first,
             "the tokens or the block are outside the sequence");
  const MadeKeys keys{strided<const float>(made, "made", {count, heads, queries.nope + value}), first, count, value};
  const int32_t* row = pages_of(pages, length, entries);
  auto* carried = view<float>(shares, "shares", {heads, tokens, share_width(value)});
  auto* results = view<float>(out, "out", {tokens, heads, value});
  unlocked([&] { attend_expanded(dense, queries, tokens, length, keys, row, cache, carried, results); });
}

}  // namespace

void bind_mixers(py::module_& module, py::class_<Dense>& dense) {
  module.def("share_width", &share_width);
  dense.def("gated_delta_net", &checked_delta_net)
      .def("add_ngrams", &checked_ngrams)
      .def("cache_latents", &checked_cache)
      .def("read_latents", &checked_read)
      .def("attend_absorbed", &checked_absorbed)
      .def("attend_expanded", &checked_expanded);
}

}  // namespace kt
