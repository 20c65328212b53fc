// What the bindings of the CPU runner's operations share.
#pragma once

#include "amx/dense.h"
#include "arrays.h"

namespace kt {

using Optional = std::optional<py::array>;
using Floats = py::array_t<float>;
using Bf16s = py::array_t<int16_t>;  // torch reads int16 and can view it as BF16

inline Bf16* data_of(Bf16s& array) { return reinterpret_cast<Bf16*>(array.mutable_data()); }

template <class Function>
void unlocked(Function function) {
  const py::gil_scoped_release released;
  function();
}

inline void require_below(std::span<const int32_t> values, int64_t end, const char* message) {
  for (const int value : values) KT_REQUIRE(value >= 0 && value < end, message);
}

// Only the last dim need be contiguous.
template <class T>
Strided<T> strided(const py::array& array, const char* name, Shape shape) {
  constexpr py::ssize_t kBytes = sizeof(T);
  T* data = view<T>(array, name, shape, true);
  return {data, array.strides(0) / kBytes, array.ndim() > 2 ? array.strides(1) / kBytes : 0};
}

template <class T>
Strided<T> strided(const Optional& array, const char* name, Shape shape) {
  return array ? strided<T>(*array, name, shape) : Strided<T>{};
}

inline std::span<const Span> spans_of(const py::array& array, int tokens) {
  const int count = array.shape(0);
  const std::span spans(reinterpret_cast<const Span*>(view<const int32_t>(array, "spans", {count, 3})), count);
  for (const auto [first, rows, length] : spans)
    KT_REQUIRE(first >= 0 && rows > 0 && rows <= tokens - first && rows <= length, "a span is outside the batch");
  return spans;
}

// Checks the pages of a sequence's first `length` positions.
inline void require_pages(std::span<const int32_t> row, int64_t length, int64_t pages) {
  KT_REQUIRE(length <= std::ssize(row) * kPageTokens, "a span is outside its row of the page table");
  require_below(row.first(ceil_div(length, kPageTokens)), pages, "a page is outside the cache");
}

inline Strided<const int32_t> table_of(const py::array& page_table, std::span<const Span> spans, int64_t pages) {
  const auto table = strided<const int32_t>(page_table, "page_table", {std::ssize(spans), page_table.shape(1)});
  for (int i = 0; const Span& span : spans)
    require_pages({table(i++), size_t(page_table.shape(1))}, span.length, pages);
  return table;
}

inline std::span<const int32_t> slots_of(const py::array& array, int tokens, int64_t pages) {
  const std::span slots(view<const int32_t>(array, "slots", {tokens}), tokens);
  require_below(slots, pages * kPageTokens, "a slot is outside the cache");
  return slots;
}

// FP8 arrives as bytes, so the last size of each array is twice its words.
inline PagedCache cache_of(const py::array& keys, const py::array& values, bool keys_in_rows = false) {
  const bool is_fp8 = keys.itemsize() == 1;
  const int pages = keys.shape(0), heads = keys.shape(1), dim = values.shape(3), words = is_fp8 ? dim / 2 : dim;
  KT_REQUIRE(dim % 16 == 0 && dim <= kMaxHeadDim,
             "the CPU runner needs a head size that is a multiple of 16, up to 512");
  const auto words_of = [&](const py::array& array, const char* name, int rows, int columns) {
    return is_fp8 ? reinterpret_cast<uint16_t*>(view<uint8_t>(array, name, {pages, heads, rows, 2 * columns}))
                  : view<Bf16>(array, name, {pages, heads, rows, columns});
  };
  uint16_t* key_words =
      keys_in_rows ? words_of(keys, "keys", kPageTokens, words) : words_of(keys, "keys", words, kPageTokens);
  return {key_words, words_of(values, "values", kPageTokens, words), heads, dim, is_fp8, keys_in_rows};
}

void bind_dense_rows(py::class_<Dense>& dense);
void bind_mixers(py::module_& module, py::class_<Dense>& dense);
void bind_sparse(py::class_<Dense>& dense);

}  // namespace kt
