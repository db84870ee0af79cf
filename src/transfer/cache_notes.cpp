#include "transfer/cache_notes.hpp"

#include <algorithm>
#include <charconv>

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "os/small_file.hpp"

namespace mstore {
namespace {

std::string checksum_line(std::string_view text) {
  return Digest::of(bytes_of(text)).hex() + "\n";
}

void write_note(const StoreDirectory& store, const std::string& path, const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  os::replace_small_file(store.file_system(), path, checksum_line(text) + text);
}

std::optional<std::vector<std::string>> read_note(const std::string& path) {
  const std::string text = os::read_small_file(path).value_or("");
  std::string_view rest = std::string_view(text).substr(text.find('\n') + 1);
  if (!text.starts_with(checksum_line(rest)) || !text.ends_with('\n')) return {};
  std::vector<std::string> lines;
  for (; !rest.empty(); rest.remove_prefix(lines.back().size() + 1))
    lines.emplace_back(rest.substr(0, rest.find('\n')));
  return lines;
}

std::string short_sha256(const std::string& text) {
  return Sha256::of(bytes_of(text)).hex().substr(0, 32);
}

}  // namespace

std::string cache_folder_name(const std::string& location) {
  return short_sha256(location);
}

bool CacheNotes::Origin::is_at(const std::string& location) const {
  return std::ranges::count(locations, printable(location)) > 0;
}

bool CacheNotes::is_ordinary_store() const {
  if (os::status(folder_)) return false;
  try {
    if (!store_.exists()) return false;
  } catch (const CorruptError&) {
    // A damaged one, then.
  }
  // Another process may have made both meanwhile, and makes the notes' folder first.
  return !os::status(folder_);
}

void CacheNotes::create() const {
  store_.file_system().make_directories(folder_);
}

std::optional<CacheNotes::Origin> CacheNotes::origin() const {
  const std::vector<std::string> lines = read_note(origin_file()).value_or(std::vector<std::string>());
  const std::optional<Digest> identity = lines.size() > 1 ? Digest::parse(lines[0]) : std::nullopt;
  if (!identity) return {};
  return Origin{*identity, {lines.begin() + 1, lines.end()}};
}

void CacheNotes::set_origin(const Origin& origin) const {
  std::vector<std::string> lines = origin.locations;
  lines.insert(lines.begin(), origin.identity.hex());
  write_note(store_, origin_file(), lines);
}

void CacheNotes::clear() const {
  store_.file_system().remove(origin_file());
  for (const std::string& name : os::list_directory(folder_))
    store_.file_system().remove(cat(folder_, "/", name));
  store_.file_system().sync_directory(folder_);
}

std::string CacheNotes::answers_file(const std::string& ref) const {
  return cat(folder_, "/", short_sha256(ref));
}

std::optional<std::vector<CacheNotes::Answer>> CacheNotes::answers(const std::string& ref) const {
  const std::optional<std::vector<std::string>> lines = read_note(answers_file(ref));
  if (!lines) return {};
  std::vector<Answer> all;
  for (const std::string& line : *lines) {
    Answer& answer = all.emplace_back();
    std::from_chars(line.data(), line.data() + line.size(), answer.number);
    answer.id = Digest::parse(line.substr(line.find(' ') + 1)).value_or(Digest());
  }
  return all;
}

void CacheNotes::set_answers(const std::string& ref, const std::vector<Answer>& answers) const {
  if (this->answers(ref) == answers) return;
  std::vector<std::string> lines;
  for (const Answer& answer : answers) lines.push_back(cat(answer.number, " ", answer.id.hex()));
  try {
    write_note(store_, answers_file(ref), lines);
  } catch (const SystemError&) {
    // A full disk must not keep a withdrawn version as the last known, and removing needs no room.
    if (answers.empty()) store_.file_system().remove_quietly(answers_file(ref));
  }
}

}  // namespace mstore
