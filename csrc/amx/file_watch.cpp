#include "amx/file_watch.h"

#include <poll.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <string>

namespace kt {
namespace {

constexpr int kEventMs = 100;  // the kernel reports a change just after it shows
constexpr int kSamples = 16, kSampleBytes = 256;

size_t sample_of(int descriptor, off_t size) {
  std::string bytes(kSamples * kSampleBytes, 0);
  for (int i = 0; i < kSamples; ++i)
    if (pread(descriptor, &bytes[i * kSampleBytes], kSampleBytes, size * (2 * i + 1) / (2 * kSamples)) < 0) break;
  return std::hash<std::string>()(bytes);
}

}  // namespace

FileWatch::FileWatch() : events_(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)) {}

FileWatch::~FileWatch() { close(events_); }

void FileWatch::add(int descriptor) {
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  File& file = files_.emplace_back();
  file.descriptor = descriptor;
  file.watch = inotify_add_watch(events_, path.c_str(), IN_MODIFY | IN_ATTRIB);
  file.is_written = fstat(descriptor, &file.known);
  file.sample = sample_of(descriptor, file.known.st_size);
}

bool FileWatch::has_changed(size_t number) {
  const std::lock_guard lock(mutex_);
  File& file = files_[number];
  take_events(0);
  if (!file.is_written && !is_as_known(file)) {
    take_events(kEventMs);
    file.is_written |= !is_as_known(file);
  }
  return file.is_written;
}

bool FileWatch::is_as_known(const File& file) const {
  struct stat now;
  return !fstat(file.descriptor, &now) && now.st_size == file.known.st_size &&
         now.st_mtim.tv_sec == file.known.st_mtim.tv_sec && now.st_mtim.tv_nsec == file.known.st_mtim.tv_nsec;
}

void FileWatch::take_events(int wait_ms) {
  pollfd waiting{events_, POLLIN, 0};
  if (poll(&waiting, 1, wait_ms) < 1) return;
  // The events of a file carry no name, so all have one size.
  for (inotify_event event; read(events_, &event, sizeof event) == sizeof event;)
    for (File& file : files_) {
      const uint32_t mask = event.wd == file.watch || event.mask & IN_Q_OVERFLOW ? event.mask : 0;
      if (mask & (IN_MODIFY | IN_Q_OVERFLOW)) file.is_written = true;
      if (struct stat now; mask & IN_ATTRIB && !fstat(file.descriptor, &now)) {
        file.known.st_mtim = now.st_mtim;
        file.is_written |= sample_of(file.descriptor, file.known.st_size) != file.sample;
      }
    }
}

}  // namespace kt
