#include "amx/dense_rows.h"

#include "dense.h"
#include "matrices.h"

namespace kt {
namespace {

Bf16s checked_add_norm(Dense& dense, py::array residual, Optional delta, float scale, py::array weight, float eps) {
  const int tokens = residual.shape(0), width = residual.shape(1);
  const auto sums = strided<float>(residual, "residual", {tokens, width});
  const auto added = strided<const float>(delta, "delta", {tokens, width});
  const auto* weights = view<const float>(weight, "weight", {width});
  Bf16s out({tokens, width});
  unlocked([&] { add_norm(dense, sums, added, scale, weights, eps, tokens, width, data_of(out)); });
  return out;
}

Bf16s checked_round(Dense& dense, py::array x) {
  const int tokens = x.shape(0), heads = x.shape(1), dims = x.shape(2);
  const auto rows = strided<const float>(x, "x", {tokens, heads, dims});
  Bf16s out({tokens, heads * dims});
  unlocked([&] { round_to_bf16(dense, rows, tokens, heads, dims, data_of(out)); });
  return out;
}

Bf16s checked_activate(Dense& dense, py::array gate_up, const std::string& name, float limit) {
  const int tokens = gate_up.shape(0), width = gate_up.shape(1) / 2;
  const auto rows = strided<const float>(gate_up, "gate_up", {tokens, 2 * width});
  const Activation activation{named<Activation::Kind>(name, Activation::kNames), limit};
  Bf16s out({tokens, width});
  unlocked([&] { activate(dense, activation, rows, tokens, width, data_of(out)); });
  return out;
}

void checked_add_shared(Dense& dense, py::array shared, Optional gate, py::array routed) {
  const int tokens = shared.shape(0), width = shared.shape(1);
  const auto sums = strided<float>(shared, "shared", {tokens, width});
  const auto gates = strided<const float>(gate, "gate", {tokens, 1});
  const auto added = strided<const float>(routed, "routed", {tokens, width});
  unlocked([&] { add_shared(dense, sums, gates, added, tokens, width); });
}

Bf16s checked_norm_streams(Dense& dense, py::array residual, Optional delta, py::array norm, float eps) {
  const int tokens = residual.shape(0), streams = norm.shape(0), width = norm.shape(1);
  const auto sums = strided<float>(residual, "residual", {tokens, residual.shape(1)});
  const auto added = strided<const float>(delta, "delta", {tokens, width});
  const auto* weights = view<const float>(norm, "norm", {streams, width});
  KT_REQUIRE(residual.shape(1) >= norm.size() + streams, "residual must hold the streams and a weight for each");
  Bf16s out({tokens, streams * width});
  unlocked([&] { norm_streams(dense, sums, added, weights, eps, tokens, streams, width, data_of(out)); });
  return out;
}

Bf16s checked_activate_gates(Dense& dense, py::array projected, py::array weights, int rank, int streams) {
  const int tokens = projected.shape(0), width = projected.shape(1);
  const auto rows = strided<const float>(projected, "projected", {tokens, width});
  const auto injected = strided<float>(weights, "weights", {tokens, weights.shape(1)});
  KT_REQUIRE(rank >= 0 && rank <= width && width - rank <= weights.shape(1),
             "projected must hold the gates, and then at most as many columns as weights");
  Bf16s out({tokens, rank});
  unlocked([&] { activate_gates(dense, rows, tokens, rank, width - rank, streams, injected, data_of(out)); });
  return out;
}

Bf16s checked_gated_mean(Dense& dense, py::array x, py::array gates, int streams) {
  KT_REQUIRE(streams > 0, "streams must be positive");
  const int tokens = x.shape(0), width = x.shape(1) / streams;
  const auto* rows = view<const Bf16>(x, "x", {tokens, streams * width});
  const auto logits = strided<const float>(gates, "gates", {tokens, streams * width});
  Bf16s out({tokens, width});
  unlocked([&] { gated_mean(dense, rows, logits, tokens, streams, width, data_of(out)); });
  return out;
}

void checked_norm_heads(Dense& dense, py::array x, float eps) {
  const int tokens = x.shape(0), heads = x.shape(1), dims = x.shape(2);
  const auto rows = strided<float>(x, "x", {tokens, heads, dims});
  unlocked([&] { norm_heads(dense, rows, eps, tokens, heads, dims); });
}

py::tuple checked_split(Dense& dense, py::array residual, py::array delta, py::array weights, float eps) {
  const int tokens = residual.shape(0), width = residual.shape(1);
  const auto sums = strided<float>(residual, "residual", {tokens, width});
  const auto added = strided<const float>(delta, "delta", {tokens, width});
  const auto* norms = view<const float>(weights, "weights", {4, width});
  Bf16s first({tokens, width}), second({tokens, width}), third({tokens, width});
  Bf16* const outs[] = {data_of(first), data_of(second), data_of(third)};
  unlocked([&] { split_branches(dense, sums, added, norms, eps, tokens, width, outs); });
  return py::make_tuple(first, second, third);
}

void checked_join(Dense& dense, py::array residual, py::array first, py::array second, py::array weights, float scale,
                  float eps) {
  const int tokens = residual.shape(0), width = residual.shape(1);
  const auto scaled = strided<float>(residual, "residual", {tokens, width});
  const auto sums = strided<float>(first, "first", {tokens, width});
  const auto added = strided<const float>(second, "second", {tokens, width});
  const auto* norms = view<const float>(weights, "weights", {3, width});
  unlocked([&] { join_branches(dense, scaled, sums, added, norms, scale, eps, tokens, width); });
}

py::tuple checked_route(Dense& dense, py::array logits, int top_k, Optional bias, bool renormalize,
                        const std::string& scores, float scale, int groups, int kept_groups, int group_best) {
  const int tokens = logits.shape(0), experts = logits.shape(1);
  KT_REQUIRE(top_k >= 1 && top_k <= experts, "top_k must be between 1 and the number of experts");
  KT_REQUIRE(kept_groups >= groups ||
                 (kept_groups > 0 && experts % groups == 0 && group_best > 0 && group_best <= experts / groups),
             "the groups must divide the experts, and hold at least group_best each");
  const auto rows = strided<const float>(logits, "logits", {tokens, experts});
  const auto kind = named<Router::Scores>(scores, Router::kScoreNames);
  const auto* biases = view<const float>(bias, "bias", {experts});
  const Router router{experts, top_k, renormalize, kind, scale, groups, kept_groups, group_best, biases};
  py::array_t<int32_t> ids({tokens, top_k});
  Floats weights({tokens, top_k});
  unlocked([&] { route(dense, router, rows, tokens, ids.mutable_data(), weights.mutable_data()); });
  return py::make_tuple(ids, weights);
}

}  // namespace

void bind_dense_rows(py::class_<Dense>& dense) {
  dense.def("add_norm", &checked_add_norm)
      .def("round_to_bf16", &checked_round)
      .def("activate", &checked_activate)
      .def("add_shared", &checked_add_shared)
      .def("norm_streams", &checked_norm_streams)
      .def("activate_gates", &checked_activate_gates)
      .def("gated_mean", &checked_gated_mean)
      .def("norm_heads", &checked_norm_heads)
      .def("split_branches", &checked_split)
      .def("join_branches", &checked_join)
      .def("route", &checked_route);
}

}  // namespace kt
