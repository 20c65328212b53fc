#include "amx/indexer.h"
#include "amx/sparse_attention.h"
#include "dense.h"

namespace kt {
namespace {

HeadRope rope_of(const Optional& norm, float eps, const py::array& cos_sin, bool by_halves, int tokens, int dim) {
  const int rope_dims = cos_sin.shape(1);
  KT_REQUIRE(dim <= kMaxHeadDim, "the CPU runner needs a head size of at most 512");
  KT_REQUIRE(rope_dims % 2 == 0 && rope_dims <= dim, "cos_sin must have an even width of at most the head size");
  const auto* angles = view<const float>(cos_sin, "cos_sin", {tokens, rope_dims});
  return {view<const float>(norm, "norm", {dim}), angles, eps, dim, rope_dims, by_halves};
}

EntryCache entries_of(const py::array& entries, int ratio) {
  const int pages = entries.shape(0), page_entries = entries.shape(1), dim = entries.shape(2);
  KT_REQUIRE(ratio > 0 && page_entries > 0, "the ratio and a page's entries must be positive");
  KT_REQUIRE(dim <= kMaxHeadDim, "the CPU runner needs a head size of at most 512");
  return {view<Bf16>(entries, "entries", {pages, page_entries, dim}), page_entries, dim, ratio};
}

// Checks the pages of the entries that are finished.
Strided<const int32_t> entry_table_of(const py::array& page_table, std::span<const Span> spans, const EntryCache& cache,
                                      int64_t pages) {
  const auto table = strided<const int32_t>(page_table, "page_table", {std::ssize(spans), page_table.shape(1)});
  for (int i = 0; const Span& span : spans) {
    const int used = ceil_div(span.length / cache.ratio, cache.page_entries);
    KT_REQUIRE(used <= page_table.shape(1), "a span is outside its row of the page table");
    require_below({table(i++), size_t(used)}, pages, "a page is outside the cache");
  }
  return table;
}

Bf16s checked_rope(Dense& dense, py::array x, Optional norm, float eps, py::array cos_sin, bool by_halves) {
  const int tokens = x.shape(0), heads = x.shape(1), dim = x.shape(2);
  const HeadRope rope = rope_of(norm, eps, cos_sin, by_halves, tokens, dim);
  const auto rows = strided<const float>(x, "x", {tokens, heads, dim});
  Bf16s out({tokens, heads, dim});
  unlocked([&] { rope_heads(dense, rows, tokens, heads, rope, data_of(out)); });
  return out;
}

void checked_compress(Dense& dense, py::array x, Optional gate_bias, py::array norm, float eps, py::array cos_sin,
                      bool by_halves, py::array unfinished, py::array state_pages, py::array spans,
                      py::array page_table, py::array entries, int ratio) {
  const EntryCache cache = entries_of(entries, ratio);
  const int tokens = x.shape(0), dim = cache.dim, parts = gate_bias ? gate_bias->shape(1) : 1;
  const int places = unfinished.shape(1);
  KT_REQUIRE(parts > 0 && places > 0, "gate_bias must have a part, and unfinished a place");
  const Compression compression{strided<const float>(x, "x", {tokens, gate_bias ? 2 * parts * dim : dim}),
                                view<const float>(gate_bias, "gate_bias", {ratio, parts, dim}),
                                parts,
                                places,
                                rope_of(norm, eps, cos_sin, by_halves, tokens, dim),
                                view<float>(unfinished, "unfinished", {unfinished.shape(0), places, parts, 2, dim}),
                                view<const int32_t>(state_pages, "state_pages", {tokens})};
  require_below({compression.state_pages, size_t(tokens)}, unfinished.shape(0), "a page is outside the cache");
  const auto sequences = spans_of(spans, tokens);
  const auto table = entry_table_of(page_table, sequences, cache, entries.shape(0));
  unlocked([&] { compress(dense, compression, sequences, table, cache); });
}

py::array_t<int32_t> checked_choice(Dense& dense, py::array q, Optional weights, py::array spans, py::array page_table,
                                    py::array entries, int ratio, int top_k) {
  const EntryCache keys = entries_of(entries, ratio);
  const int tokens = q.shape(0), heads = q.shape(1);
  KT_REQUIRE(heads > 0 && heads <= kMaxIndexQueries, "the CPU runner needs an indexer of at most 192 heads");
  KT_REQUIRE(top_k > 0, "top_k must be positive");
  const auto* queries = view<const Bf16>(q, "q", {tokens, heads, keys.dim});
  const auto factors = strided<const float>(weights, "weights", {tokens, heads});
  const auto sequences = spans_of(spans, tokens);
  const auto table = entry_table_of(page_table, sequences, keys, entries.shape(0));
  py::array_t<int32_t> chosen({tokens, top_k});
  int32_t* out = chosen.mutable_data();
  unlocked([&] { choose_entries(dense, queries, factors, heads, sequences, table, keys, top_k, out); });
  return chosen;
}

Bf16s checked_attention(Dense& dense, py::array q, float scale, py::array chosen, int block, py::array spans,
                        py::array page_table, py::array keys, py::array values) {
  const PagedCache cache = cache_of(keys, values, true);
  const int tokens = q.shape(0), heads = q.shape(1), top_k = chosen.shape(1);
  KT_REQUIRE(heads % cache.kv_heads == 0, "query heads must be a multiple of the KV heads");
  KT_REQUIRE(block > 0 && top_k > 0, "the block and top_k must be positive");
  const auto* rows = view<const float>(q, "q", {tokens, heads, cache.head_dim});
  const auto* numbers = view<const int32_t>(chosen, "chosen", {tokens, top_k});
  const auto sequences = spans_of(spans, tokens);
  const auto table = table_of(page_table, sequences, keys.shape(0));
  std::vector<SparseQuery> queries;
  for (int i = 0; const auto& [first, count, length] : sequences) {
    for (int token = first; token < first + count; ++token) {
      const ChosenKeys own{numbers + size_t(token) * top_k, top_k, block, length - count + token - first + 1};
      require_below({own.chosen, size_t(own.whole_blocks())}, own.end / block, "a chosen block is not visible");
      queries.push_back({token, table(i), own});
    }
    ++i;
  }
  Bf16s out({tokens, heads * cache.head_dim});
  unlocked([&] { attend_blocks(dense, rows, heads, scale, queries, cache, data_of(out)); });
  return out;
}

}  // namespace

void bind_sparse(py::class_<Dense>& dense) {
  dense.def("rope_heads", &checked_rope)
      .def("compress", &checked_compress)
      .def("choose_entries", &checked_choice)
      .def("attend_blocks", &checked_attention);
}

}  // namespace kt
