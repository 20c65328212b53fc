#include "amx/client.h"
#include "amx/server.h"
#include "arrays.h"

namespace kt {
namespace {

void submit(Client& client, int layer, py::array x, py::array ids, py::array weights, std::optional<py::array> slots) {
  const MailboxShape& shape = client.box().shape;
  const int rows = x.shape(0);
  const auto* x_data = view<const Bf16>(x, "x", {rows, shape.hidden});
  const auto* id_data = view<const int32_t>(ids, "ids", {rows, shape.top_k});
  const auto* weight_data = view<const float>(weights, "weights", {rows, shape.top_k});
  const auto* slot_data = view<const int32_t>(slots, "slots", {rows});
  const py::gil_scoped_release unlocked;
  client.submit(layer, rows, x_data, id_data, weight_data, slot_data);
}

}  // namespace

void bind_mailbox(py::module_& module) {
  module.attr("REFUSED") = int(kMailboxRefused);
  module.attr("MAX_SLOTS") = kMaxSlots;

  py::class_<Server>(module, "Server")
      .def(py::init<Engine&>(), "engine"_a, py::keep_alive<1, 2>())
      .def("attach", &Server::attach, "memfd"_a, "max_rows"_a, "top_k"_a)
      .def("detach", &Server::detach, "number"_a, Unlocked())
      .def("add_adapter", &Server::add_adapter, "mailbox"_a, "memfd"_a, Unlocked())
      .def("remove_adapter", &Server::remove_adapter, "mailbox"_a, "adapter"_a, Unlocked())
      .def_property_readonly("doorbell", &Server::doorbell);

  py::class_<Client>(module, "Client")
      .def(py::init<int, int, int, bool, int>(), "mailbox_fd"_a, "doorbell"_a, "connection"_a, "sleeps"_a,
           "silence_ms"_a = kSilenceMs)
      .def("reconnect", &Client::reconnect, "doorbell"_a, "connection"_a)
      .def("give_up", &Client::give_up)
      .def("open_step", &Client::open_step)
      .def("close_step", &Client::close_step)
      .def("set_slot", &Client::set_slot, "slot"_a, "adapter"_a)
      .def("submit", &submit, "layer"_a, "x"_a, "ids"_a, "weights"_a, "slots"_a = py::none())
      .def("wait", &Client::wait, Unlocked())
      .def_property_readonly("sums",
                             [](py::object self) {
                               const Mailbox& box = self.cast<Client&>().box();
                               return py::array_t<float>({box.shape.max_rows, box.shape.hidden}, box.sums, self);
                             })
      .def_property_readonly("tally",
                             [](py::object self) {
                               const Mailbox& box = self.cast<Client&>().box();
                               return py::array_t<uint64_t>(box.shape.tally_words, box.tally, self);
                             })
      .def_property_readonly("top_k", [](const Client& client) { return client.box().shape.top_k; })
      .def_property_readonly("failure", [](const Client& client) { return int(client.failure()); })
      .def_property_readonly("address", [](const Client& client) { return uintptr_t(client.box().header); })
      .def_property_readonly("size", [](const Client& client) { return client.box().bytes; });
}

}  // namespace kt
