// Tells whether open files have been written to.
#pragma once

#include <sys/stat.h>

#include <mutex>
#include <vector>

namespace kt {

// A new size or time of modification counts as a write, unless inotify reports that only attributes were set, as by
// `touch`. The time is still needed, since inotify sees no write through a mapping or from another host.
// Such a write may have come beside the touch, so a sample of the file's bytes must then be as it was.
class FileWatch {
 public:
  FileWatch();
  FileWatch(const FileWatch&) = delete;
  ~FileWatch();

  // Files are numbered in this order. They must stay open.
  void add(int descriptor);
  // Any thread may call it.
  bool has_changed(size_t number);

 private:
  struct File {
    int descriptor, watch;
    struct stat known;
    size_t sample;  // a hash
    bool is_written;
  };

  bool is_as_known(const File& file) const;
  void take_events(int wait_ms);

  std::mutex mutex_;
  int events_;  // -1 if the user has no inotify instance left
  std::vector<File> files_;
};

}  // namespace kt
