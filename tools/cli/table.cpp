#include "table.hpp"

#include <flatbuffers/util.h>

#include <algorithm>
#include <cctype>
#include <clocale>
#include <cwchar>
#include <span>

#include "base/text.hpp"

namespace mstore::cli {
namespace {

constexpr std::string_view gap = "  ";

/// Steps over one letter of printable text, and returns the columns that it takes. The output is UTF-8
/// whatever the user's locale is.
std::size_t take_letter(const char*& at) {
  static auto* const utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const int code = flatbuffers::FromUTF8(&at);
  if (code < 0x80 || utf8 == nullptr) return 1;
  auto* const former = ::uselocale(utf8);
  const int width = ::wcwidth(static_cast<wchar_t>(code));
  ::uselocale(former);
  return width < 0 ? 1 : static_cast<std::size_t>(width);
}

std::size_t width_of(const std::string& text) {
  std::size_t width = 0;
  for (const char* at = text.c_str(); *at != '\0';) width += take_letter(at);
  return width;
}

/// Breaks after a space or a separator, where there is one in the second half of the line. Every line but the
/// first starts with `indent`.
std::vector<std::string> break_lines(const std::string& text, std::size_t columns,
                                     std::string_view indent = "") {
  std::vector<std::string> lines;
  for (const char* start = text.c_str(); *start != '\0';) {
    const char* end = start;
    const char* seam = nullptr;
    const std::string_view margin = lines.empty() ? "" : indent;
    for (std::size_t width = margin.size(); *end != '\0';) {
      const char* next = end;
      width += take_letter(next);
      if (width > columns && end != start) break;
      if (2 * width >= columns && std::string_view(" ./").find(*end) != std::string_view::npos) {
        const bool in_number = *end == '.' && end != start &&
                               std::isdigit(static_cast<unsigned char>(end[-1])) != 0 &&
                               std::isdigit(static_cast<unsigned char>(*next)) != 0;
        if (!in_number) seam = next;
      }
      end = next;
    }
    if (*end != '\0' && *end != ' ' && seam != nullptr) end = seam;
    lines.push_back(cat(margin, std::string_view(start, end)));
    start = *end == ' ' ? end + 1 : end;
  }
  return lines;
}

}  // namespace

void print_wrapped(const std::string& text) {
  for (const std::string& line : break_lines(printable(text), output_columns().value_or(SIZE_MAX)))
    print(line);
}

void Table::heading(const std::vector<std::string>& titles) {
  Row& row = rows_.emplace_back();
  for (const std::string& title : titles) row.emplace_back(title, Style::dim);
  has_heading_ = true;
}

void Table::add(std::vector<Cell> cells) {
  for (Cell& cell : cells) cell.text = printable(cell.text);
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  // One very long cell must not pad every other row to its length.
  constexpr std::size_t widest = 256;
  Widths widths(alignments_.size());
  for (const Row& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::clamp(width_of(row[i].text), widths[i], widest);
  }
  const std::optional<std::size_t> columns = output_columns();
  if (columns && !narrow(widths, *columns)) return print_paragraphs(*columns);
  for (const Row& row : rows_) columns ? print_broken(row, widths) : print_line(row, widths);
}

bool Table::narrow(Widths& widths, std::size_t columns) const {
  // An id and a histogram stay whole.
  constexpr std::size_t narrowest = 12;
  while (!widths.empty() && widths.back() == 0) widths.pop_back();
  std::size_t total = 0;
  for (const std::size_t width : widths) total += width + gap.size();
  for (; total > columns + gap.size(); --total) {
    std::size_t* chosen = nullptr;
    for (std::size_t i = 0; i < widths.size(); ++i) {
      if (alignments_[i] == 'l' && widths[i] > narrowest && (chosen == nullptr || widths[i] >= *chosen))
        chosen = &widths[i];
    }
    if (chosen == nullptr) return false;
    --*chosen;
  }
  return true;
}

void Table::print_line(const Row& row, const Widths& widths) const {
  std::string line;
  for (std::size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
    const std::string padding(widths[i] - std::min(widths[i], width_of(row[i].text)), ' ');
    const std::string text = styled(row[i].text, row[i].style);
    line += alignments_[i] == 'r' ? cat(padding, text, gap) : cat(text, padding, gap);
  }
  cli::print(line.substr(0, line.find_last_not_of(' ') + 1));
}

void Table::print_broken(const Row& row, const Widths& widths) const {
  std::vector<Row> lines;
  for (std::size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
    // Indented, the rest of a name does not pass for a row.
    const std::vector<std::string> parts = break_lines(row[i].text, widths[i], gap);
    lines.resize(std::max(lines.size(), parts.size()), Row(row.size(), ""));
    for (std::size_t line = 0; line < parts.size(); ++line) lines[line][i] = {parts[line], row[i].style};
  }
  for (const Row& line : lines) print_line(line, widths);
}

void Table::print_paragraphs(std::size_t columns) const {
  for (const Row& row : std::span(rows_).subspan(has_heading_ ? 1 : 0)) {
    std::string line;
    std::size_t used = 0;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const bool titled = has_heading_ && i > 0 && i < rows_[0].size() && !row[i].text.empty();
      const std::string text = titled ? cat(rows_[0][i].text, " ", row[i].text) : row[i].text;
      for (const std::string& part : break_lines(text, columns - gap.size())) {
        if (used > 0 && used + gap.size() + width_of(part) > columns) {
          cli::print(line);
          line = gap;
          used = gap.size();
        } else if (used > 0) {
          line += gap;
          used += gap.size();
        }
        line += styled(part, row[i].style);
        used += width_of(part);
      }
    }
    cli::print(line);
  }
}

}  // namespace mstore::cli
