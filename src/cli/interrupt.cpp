#include "cli/interrupt.hpp"

#include <atomic>
#include <csignal>
#include <cstring>
#include <stdexcept>
#include <string>

namespace moefuse::cli {
namespace {

std::atomic<int> pending_signal = 0;

void record(int signal) {
  pending_signal = signal;
  std::signal(signal, SIG_DFL);
}

}  // namespace

void defer_interrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    if (std::signal(signal, record) == SIG_IGN) std::signal(signal, SIG_IGN);  // as under nohup
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a write past the limit on file sizes then fails as on a full disk
}

void throw_if_interrupted() {
  if (pending_signal == 0) return;
  throw std::runtime_error(std::string("interrupted (") + strsignal(pending_signal) + "); nothing was written");
}

void resume_interrupt() {
  if (pending_signal != 0) std::raise(pending_signal);
}

}  // namespace moefuse::cli
