#include "console.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>

#include "base/text.hpp"
#include "duration.hpp"
#include "net/call.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

using namespace std::chrono_literals;

std::atomic<int> caught_signal = 0;

constexpr std::chrono::milliseconds redraw_interval = 100ms;
constexpr std::chrono::seconds rate_window = 5s;

std::string figures_text(const Progress& progress, std::optional<double> rate) {
  std::string text = size_text(progress.done);
  if (progress.total > 0) text += " of " + size_text(progress.total);
  if (!rate) return text;
  text += cat(", ", size_text(static_cast<std::uint64_t>(*rate)), "/s");
  if (*rate < 1 || progress.done >= progress.total) return text;
  const double seconds = std::min(static_cast<double>(progress.total - progress.done) / *rate, 1e9);
  return cat(text, ", ", duration_text(std::chrono::seconds(std::llround(std::ceil(seconds)))), " left");
}

/// At most `columns` long: a line that wraps cannot be drawn over.
std::string bar_text(const Progress& progress, std::optional<double> rate, std::size_t columns) {
  std::string line(progress.activity);
  // The figures get the same room whatever they are, so that the bar keeps its length.
  constexpr std::size_t for_figures = 53;
  const std::size_t width = std::min<std::size_t>(24, columns - std::min(columns, line.size() + for_figures));
  if (progress.total > 0 && width >= 8) {
    const std::size_t filled = std::min<std::uint64_t>(width, progress.done * width / progress.total);
    line += cat(" [", std::string(filled, '#'), std::string(width - filled, '-'), "]");
  }
  if (progress.total > 0 || progress.done > 0) line += " " + figures_text(progress, rate);
  return line.substr(0, columns);
}

}  // namespace

void stop_if_interrupted() {
  if (const int signal = caught_signal; signal != 0) throw Interrupted{signal};
}

void pause_for(std::chrono::milliseconds length) {
  net::Call().pause(length);
}

void request_together(std::size_t count, const std::function<void(std::size_t)>& work) {
  net::Call().together(count, net::connection_count(16), [&](const net::Call&, std::size_t i) {
    // The console hears only its own thread.
    const Monitor monitor([](const Progress&) { stop_if_interrupted(); });
    work(i);
  });
}

Console::Console()
    : next_(Clock::now() + 200ms), monitor_([this](const Progress& progress) { show(progress); }, warn) {
  struct sigaction action{};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  // A second signal ends the process at once.
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited{};
    ::sigaction(signal, nullptr, &inherited);
    // One that is ignored, as under nohup, stays so.
    if (inherited.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
  }
}

Console::~Console() {
  clear_bar();
}

void Console::show(const Progress& progress) {
  stop_if_interrupted();
  const Clock::time_point now = Clock::now();
  record(progress, now);
  if (now < next_) return;
  next_ = now + redraw_interval;
  if (const std::size_t columns = bar_columns(); columns > 0)
    show_bar(bar_text(progress, rate(progress, now), columns));
}

void Console::record(const Progress& progress, Clock::time_point now) {
  // Bytes that must go again take `done` back a little. A new stage takes it back to the start.
  if (progress.activity != activity_ || (!samples_.empty() && progress.done < samples_.front().done)) {
    activity_ = progress.activity;
    samples_.clear();
  }
  if (samples_.empty() || now - samples_.back().time >= redraw_interval)
    samples_.push_back({now, progress.done});
  while (now - samples_.front().time > rate_window) samples_.pop_front();
}

std::optional<double> Console::rate(const Progress& progress, Clock::time_point now) const {
  const std::chrono::duration<double> span = now - samples_.front().time;
  if (span < 300ms || progress.done < samples_.front().done) return std::nullopt;
  return static_cast<double>(progress.done - samples_.front().done) / span.count();
}

}  // namespace mstore::cli
