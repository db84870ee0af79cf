// Makes the back-end calls that tests/python/backends.py sends it. Each request and answer is one line of
// percent-encoded words, and an object's bytes go through a file.

#include <fstream>
#include <iostream>
#include <sstream>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "net/url.hpp"
#include "remote/backend.hpp"

namespace mstore {
namespace {

using Words = std::vector<std::string>;

std::string contents_of(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

Words get(remote::Backend& backend, const net::Call& call, const Words& words) {
  std::ofstream out(words.at(2));
  remote::Get request{.key = words.at(1),
                      .receive = [&](std::span<const std::byte> part) { out << text_of(part); },
                      .fresh = !words.at(5).empty(),
                      .unless_tag = words.at(6),
                      .most_bytes = std::stoull("0" + words.at(5))};
  if (!words[3].empty()) request.range = {std::stoull(words[3]), std::stoull(words[4])};
  const remote::Got got = backend.get(call, request);
  return {Words{"received", "missing", "unchanged", "too_short"}.at(static_cast<std::size_t>(got.outcome)),
          got.tag};
}

Words perform(remote::Backend& backend, const net::Call& call, const Words& words) {
  const std::string& verb = words.at(0);
  Words answer;
  if (verb == "get") return get(backend, call, words);
  if (verb == "location") return {backend.location()};
  if (verb == "endpoint") return {backend.endpoint()};
  if (verb == "now") return {cat(std::chrono::system_clock::to_time_t(backend.now()))};
  if (verb == "put") {
    std::int64_t sent = 0;
    backend.put(call, words.at(1), bytes_of(contents_of(words.at(2))),
                [&](std::int64_t more) { sent += more; });
    answer = {cat(sent)};
  } else if (verb == "put_if") {
    if (const auto tag = backend.put_if(call, words.at(1), bytes_of(contents_of(words.at(2))), words.at(3)))
      answer = {*tag};
  } else if (verb == "list") {
    backend.list(call, words.at(1), [&](const remote::Listed& object) {
      answer.insert(answer.end(), {object.key, cat(object.size)});
    });
  } else if (verb == "remove") {
    backend.remove(call, std::span(words).subspan(1));
  } else {
    throw std::invalid_argument(verb);
  }
  return answer;
}

Words describe(const Error& error) {
  if (const auto* remote = dynamic_cast<const RemoteError*>(&error))
    return {"RemoteError", error.what(), cat(remote->status()), remote->code()};
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return {"ArgumentError", error.what()};
  if (dynamic_cast<const CorruptError*>(&error) != nullptr) return {"CorruptError", error.what()};
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) return {"UnsupportedError", error.what()};
  return {"Error", error.what()};
}

void say(std::string_view kind, const Words& words) {
  std::cout << kind;
  for (const std::string& word : words) std::cout << ' ' << net::escape(word);
  std::cout << '\n' << std::flush;
}

void serve(const std::string& location) {
  std::shared_ptr<remote::Backend> backend;
  for (std::string line; std::getline(std::cin, line);) {
    Words words;
    std::istringstream stream(line + ' ');
    for (std::string word; std::getline(stream, word, ' ');) words.push_back(net::unescape(word));
    const std::string mood = words[0];
    words.erase(words.begin());
    int reports = 0;
    const Monitor monitor(
        [&](const Progress&) {
          if (mood == "interrupted" && ++reports == 4) throw Error("interrupted");
        },
        [](const std::string& message) { say("warning", {message}); });
    try {
      if (!backend) backend = remote::open_backend(location);
      say("done", perform(*backend, mood == "hurried" ? net::Call().in_a_hurry() : net::Call(), words));
    } catch (const Error& error) {
      say("failed", describe(error));
    }
  }
}

}  // namespace
}  // namespace mstore

int main(int count, char** arguments) {
  if (count != 2) return 2;
  mstore::serve(arguments[1]);
}
