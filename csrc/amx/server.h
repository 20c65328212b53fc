// The sidecar's serving thread: it watches every client's mailbox in turn, and is the engine's worker 0.
#pragma once

#include <map>
#include <mutex>

#include "amx/mailbox.h"
#include "amx/moe.h"
#include "amx/shelf.h"
#include "amx/tally.h"

namespace kt {

class Server {
 public:
  explicit Server(Engine& engine);
  ~Server();

  // Lays a mailbox out in a memfd and starts to watch it. Returns its number.
  // The memfd is empty, or the mailbox that a sidecar now dead gave the client.
  int attach(int memfd, int max_rows, int top_k);
  // Its adapters go with it.
  void detach(int number);
  // These take time in the calling thread only. An adapter serves only the mailbox that it was added to.
  int add_adapter(int mailbox, int memfd) { return shelf_of(mailbox)->add(memfd, engine_.shape()); }
  void remove_adapter(int mailbox, int adapter) { shelf_of(mailbox)->remove(adapter); }
  // An eventfd. Clients write to it to wake the server.
  int doorbell() const { return doorbell_; }

 private:
  struct Client {
    Mapping memory;
    Mailbox box;
    std::shared_ptr<Shelf> shelf;
  };
  enum class Served { kNothing, kSpinningClient, kSleepingClient };

  std::shared_ptr<Shelf> shelf_of(int mailbox);
  void serve();
  Served answer(const Client& client);
  void beat();
  void sleep(bool briefly) const;
  void announce_change();

  Engine& engine_;
  Tally tally_{engine_};
  const int doorbell_;
  const uint64_t epoch_;
  std::mutex mutex_;
  std::map<int, Client> attached_;  // under the mutex
  int next_number_ = 0;
  std::atomic<bool> changed_{false}, stopping_{false};
  std::map<int, Client> watched_;  // the serving thread's copy
  std::thread thread_;
};

}  // namespace kt
