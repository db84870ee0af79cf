// The commands that say what a store or a remote holds.

#include <concepts>

#include "commands.hpp"
#include "console.hpp"
#include "reporting.hpp"
#include "table.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

struct Summary {
  Version newest;
  std::size_t versions = 0;
  std::vector<std::string> tags;
};

template <typename Place>
std::vector<Summary> summarise(const Place& place) {
  const std::vector<std::string> names = place.names();
  std::vector<Summary> summaries(names.size());
  const auto read = [&](std::size_t i) {
    try {
      const std::vector<Version> log = place.log(names[i]);
      Summary& summary = summaries[i] = {log.at(0), log.size()};
      for (const Version& version : log)
        summary.tags.insert(summary.tags.end(), version.tags.begin(), version.tags.end());
    } catch (const NotFoundError&) {
      // Removed since it was listed.
    }
  };
  if constexpr (std::same_as<Place, Remote>) {
    request_together(names.size(), read);
  } else {
    for (std::size_t i = 0; i < names.size(); ++i) read(i);
  }
  std::erase_if(summaries, [](const Summary& summary) { return summary.versions == 0; });
  return summaries;
}

std::string stored_text(const UsageReport& usage) {
  return cat(size_text(usage.stored_bytes), " stored",
             usage.dead_bytes > 0 ? cat(" (", size_text(usage.dead_bytes), " of it dead)") : "");
}

std::string totals_text(const UsageReport& usage) {
  return cat(stored_text(usage), ", ", size_text(usage.disk_bytes), " on disk",
             usage.checkout_bytes > 0 ? cat(" (", size_text(usage.checkout_bytes), " of it checkouts)") : "");
}

std::string totals_text(const RemoteUsageReport& usage) {
  return cat(size_text(usage.raw_bytes), " raw, ", size_text(usage.coded_bytes), " coded",
             usage.raw_bytes > 0 ? cat(" (", share_text(usage.coded_bytes, usage.raw_bytes), ")") : "", ", ",
             stored_text(usage), ", ", size_text(usage.disk_bytes), " in all objects");
}

template <typename Usage>
int report_usage(const Arguments& arguments, const Usage& usage) {
  if (as_json(arguments, usage)) return fine;
  Table table("lrrrr");
  table.heading({"NAME", "VERSIONS", "LOGICAL", "HELD ALONE", "REMOVAL FREES"});
  for (const NameUsage& name : usage.names) {
    table.add({{name.name, Style::bold},
               count_text(name.versions),
               size_text(name.logical_bytes),
               size_text(name.exclusive_bytes),
               size_text(name.freeable_bytes)});
  }
  table.print();
  print("");
  print_wrapped(cat(size_text(usage.logical_bytes), " logical, ", totals_text(usage)));
  return fine;
}

}  // namespace

int run_ls(const Arguments& arguments) {
  if (arguments.remote || arguments.store_path) require_place(arguments);
  List rows;
  Table table("lrrlll");
  table.heading({"NAME", "VERSIONS", "NEWEST", "ID", "CREATED", "TAGS"});
  for (const Summary& name : in_place(arguments, [](const auto& place) { return summarise(place); })) {
    table.add({{name.newest.name, Style::bold},
               count_text(name.versions),
               cat("v", name.newest.number),
               short_id(name.newest),
               time_text(name.newest.created),
               {join(name.tags, ", "), Style::cyan}});
    rows.items.emplace_back(plain(name.newest)).as<Dict>().append("versions", name.versions);
  }
  if (arguments.json) {
    print_json(rows);
  } else if (rows.items.empty()) {
    complain(cat(quote(place_name(arguments)), " holds no models; add one with 'mstore ",
                 arguments.remote ? "push REMOTE REF'" : "import SOURCE NAME'"));
  } else {
    table.print();
  }
  return fine;
}

int run_log(const Arguments& arguments) {
  const std::vector<Version> log =
      in_place(arguments, [&](const auto& place) { return place.log(arguments.first); });
  if (as_json(arguments, log)) return fine;
  Table table("lllrl");
  table.heading({"VERSION", "ID", "CREATED", "ADDED", "TAGS"});
  for (const Version& version : log) {
    table.add({{version.ref(), Style::bold},
               short_id(version),
               time_text(version.created),
               size_text(version.bytes_added),
               {join(version.tags, ", "), Style::cyan}});
  }
  table.print();
  return fine;
}

int run_du(const Arguments& arguments) {
  require_place(arguments);
  return in_place(arguments, [&](const auto& place) { return report_usage(arguments, place.usage()); });
}

int run_seal(const Arguments& arguments) {
  in_place(arguments, [&](const auto& place) {
    if (!arguments.json) return print(place.seal(arguments.first));
    // The ref may move between two calls, and a version cannot.
    const Version version = place.resolve(arguments.first);
    Value row = plain(version);
    row.as<Dict>().append("seal", place.seal(version));
    print_json(row);
  });
  return fine;
}

}  // namespace mstore::cli
