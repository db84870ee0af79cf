// The command that shows which models share bytes with which.

#include <algorithm>
#include <ranges>

#include "commands.hpp"
#include "reporting.hpp"
#include "store/upkeep/kinship.hpp"
#include "table.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

/// A longer line of descent is drawn at this depth, where the last column still names each parent.
constexpr std::size_t deepest_drawn = 8;

struct Branch {
  std::size_t name = 0;
  std::size_t depth = 0;
  /// The lines that pass this row on their way to later ones.
  std::string trunk;
  bool last = false;
};

/// Each name under the one that it shares the most with, depth first.
std::vector<Branch> branches_of(const std::vector<Kin>& names) {
  std::vector<std::vector<std::size_t>> children(names.size());
  std::vector<Branch> pending;
  for (std::size_t i = names.size(); i-- > 0;) {
    if (names[i].shares.empty()) {
      pending.push_back({i});
    } else {
      children[names[i].shares[0].with].push_back(i);
    }
  }
  std::vector<Branch> branches;
  while (!pending.empty()) {
    const Branch& parent = branches.emplace_back(std::move(pending.back()));
    pending.pop_back();
    const bool indents = parent.depth > 0 && parent.depth < deepest_drawn;
    const std::string trunk = cat(parent.trunk, !indents ? "" : parent.last ? "   " : "│  ");
    for (const std::size_t child : children[parent.name])
      pending.push_back({child, parent.depth + 1, trunk, child == children[parent.name].front()});
  }
  return branches;
}

Value kin_fields(const std::vector<Kin>& names, const Kin& kin) {
  List shares;
  for (const Kin::Share& share : kin.shares)
    shares.items.emplace_back(Dict{{"name", names[share.with].name}, {"shared_bytes", share.bytes}});
  return Dict{{"name", kin.name},
              {"parent", kin.shares.empty() ? Value() : Value(names[kin.shares[0].with].name)},
              {"versions", kin.versions},
              {"stored_bytes", kin.stored_bytes},
              {"exclusive_bytes", kin.exclusive_bytes},
              {"shares", std::move(shares)}};
}

std::string shares_text(const std::vector<Kin>& names, const Kin& kin) {
  constexpr std::size_t most = 3;
  std::vector<std::string> parts;
  for (const Kin::Share& share : kin.shares | std::views::take(most)) {
    parts.push_back(cat(size_text(share.bytes), " (", share_text(share.bytes, kin.stored_bytes), ") with ",
                        names[share.with].name));
  }
  if (kin.shares.size() > most)
    parts.push_back(cat("and with ", count_text(kin.shares.size() - most), " more"));
  return join(parts, ", ");
}

void print_tree(const std::vector<Kin>& names) {
  Table table("lrrl");
  table.heading({"NAME", "STORED", "HELD ALONE", "SHARES"});
  std::uint64_t apart = 0;
  std::uint64_t saved = 0;
  for (const Branch& branch : branches_of(names)) {
    const Kin& kin = names[branch.name];
    const char* twig = branch.depth == 0 ? "" : branch.last ? "└─ " : "├─ ";
    table.add({{cat(branch.trunk, twig, kin.name), branch.depth == 0 ? Style::bold : Style::plain},
               size_text(kin.stored_bytes),
               size_text(kin.exclusive_bytes),
               {shares_text(names, kin), Style::cyan}});
    apart += kin.stored_bytes;
    for (const Kin::Share& share : kin.shares) saved += share.bytes;
  }
  table.print();
  print("");
  print_wrapped(
      cat(size_text(apart - saved), " stored, of ", size_text(apart), " if no name shared with another"));
}

}  // namespace

int run_tree(const Arguments& arguments) {
  if (arguments.store_path) require_place(arguments);
  const std::vector<Kin> names = find_kinship(StoreDirectory(arguments.store().path()));
  if (arguments.json) {
    List rows;
    for (const Branch& branch : branches_of(names))
      rows.items.push_back(kin_fields(names, names[branch.name]));
    print_json(rows);
  } else if (names.empty()) {
    complain(cat(quote(place_name(arguments)), " holds no models; add one with 'mstore import SOURCE NAME'"));
  } else {
    print_tree(names);
  }
  return fine;
}

}  // namespace mstore::cli
