#include "command_line.hpp"

#include <CLI/CLI.hpp>
#include <charconv>
#include <map>
#include <set>

#include "base/text.hpp"
#include "duration.hpp"
#include "hints.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

class Help : public CLI::Formatter {
 public:
  Help() {
    label("REQUIRED", "");
    label("Positionals", "Arguments");
  }
  std::string make_usage(const CLI::App* app, std::string /*name*/) const override {
    return cat("Usage: mstore ", synopses.at(app), "\n");
  }

  std::map<const CLI::App*, std::string> synopses;
};

/// Always decimal: CLI11 would take the epoch 0010 for 8.
template <typename Count>
CLI::Option* add_count(CLI::App& to, const std::string& flag, Count& count, const std::string& help) {
  const auto read = [flag, &count](const std::string& text) {
    std::uint32_t number = 0;
    const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (fault != std::errc() || end != text.data() + text.size())
      throw CLI::ValidationError(
          cat(flag, " takes a whole number from 0 to ", UINT32_MAX, ", not ", quote(text)));
    count = number;
  };
  return to.add_option_function<std::string>(flag, read, help)->type_name("N");
}

CLI::Option* add_duration(CLI::App& to, const std::string& flag,
                          std::optional<std::chrono::milliseconds>& length, BareNumber bare,
                          const std::string& help) {
  const auto read = [flag, &length, bare](const std::string& text) {
    length = parse_duration(text, bare);
    if (!length) {
      throw CLI::ValidationError(cat(flag,
                                     " takes a number and a unit (ms, s, m, h, d or w), as in 90s or 7d, ",
                                     "of up to 100 years; not ", quote(text)));
    }
  };
  return to.add_option_function<std::string>(flag, read, help)->type_name("TIME");
}

std::string unknown_option(const CLI::App& command, const std::string& word) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  const std::string flag = word.substr(0, word.find('='));
  return cat("there is no option ", quote(flag), suggestion(flag, flags));
}

std::vector<std::string> command_names(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands(nullptr)) names.push_back(command->get_name());
  return names;
}

class Grammar {
 public:
  Grammar() {
    app.name("mstore");
    app.formatter(help_);
    help_->synopses[&app] = "[--store DIR | --remote REMOTE] COMMAND [--json]";
    app.set_version_flag("--version", "mstore " MSTORE_VERSION);
    app.require_subcommand(0, 1);
    app.footer(
        "A REF is NAME (its newest version), NAME:TAG, NAME:vN, NAME@ID or NAME@sha256:SEAL.\n"
        "A TARGET is a file, a folder or a REF; an existing path wins.\n"
        "A REMOTE is s3://BUCKET/PREFIX, a folder or, to read only, an http(s):// address.\n"
        "Exit status: 0 fine; 1 failed, damaged or different; 2 usage.\n\n"
        "Example:\n  mstore import model.safetensors gpt2\n  mstore inspect gpt2\n"
        "  mstore push s3://models/team gpt2");
    add_common(app, Where::anywhere);
    add_reading();
    add_models();
    add_transfers();
    add_history();
    add_upkeep();
  }

  CLI::App app{"A memory-mapped, zero-copy model store."};
  Invocation invocation;
  Arguments& arguments = invocation.arguments;

  /// What is wrong, then how the command is used. An unknown word comes first: it often causes the rest.
  std::vector<std::string> explain(const CLI::ParseError& error) const {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    const bool at_top = chosen.empty() || !app.remaining().empty();
    const CLI::App& meant = at_top ? app : *chosen[0];
    std::vector<std::string> extra = meant.remaining();
    std::erase(extra, "--");
    const std::string cause = misplaced_remote()          ? remote_refusal(chosen[0]->get_name())
                              : extra.empty()             ? error.what()
                              : extra[0].starts_with('-') ? unknown_option(meant, extra[0])
                              : at_top                    ? unknown_command(extra[0], command_names(app))
                                       : surplus_arguments(extra, arguments, !local_.contains(&meant));
    return {cause, cat("usage: mstore ", help_->synopses.at(&meant), "; --help says more")};
  }

 private:
  /// Whether a command takes --remote.
  enum class Where : std::uint8_t { local, anywhere };

  std::shared_ptr<Help> help_ = std::make_shared<Help>();
  std::set<const CLI::App*> local_;

  bool misplaced_remote() const {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    return arguments.remote && !chosen.empty() && local_.contains(chosen[0]);
  }

  void add_common(CLI::App& to, Where where) {
    to.add_option("--store", arguments.store_path,
                  "The store; by default $MSTORE_DIR, else ~/.local/share/mstore")
        ->type_name("DIR");
    // Bound to the optional itself, an empty value would read as none, and the command would change the
    // store.
    CLI::Option* remote = to.add_option_function<std::string>(
        "--remote", [this](const std::string& text) { arguments.remote = text; },
        "Work on this remote, and not on the store");
    remote->type_name("REMOTE");
    if (where == Where::local) {
      // Hidden, and read only to be refused with advice.
      remote->group("");
      local_.insert(&to);
    }
    to.add_flag("--json", arguments.json, "Print the result as JSON");
  }

  struct Positional {
    const char* name;
    const char* help;
  };

  /// `synopsis` starts with the command's name.
  CLI::App& command(const std::string& synopsis, Run run, Where where, const std::string& summary,
                    const std::string& example, const std::vector<Positional>& positionals = {}) {
    const std::string name = synopsis.substr(0, synopsis.find(' '));
    CLI::App& added = *app.add_subcommand(name, summary)->group("Commands");
    help_->synopses[&added] = synopsis + " [OPTIONS]";
    added.footer("Example:\n  mstore " + example);
    added.callback([this, name, run] {
      if (misplaced_remote()) throw CLI::ValidationError(remote_refusal(name));
      invocation.command = name;
      invocation.run = run;
    });
    for (std::size_t i = 0; i < positionals.size(); ++i) {
      added.add_option(positionals[i].name, i == 0 ? arguments.first : arguments.second, positionals[i].help)
          ->required()
          ->type_name("");
    }
    add_common(added, where);
    return added;
  }

  static void repeatable(CLI::App& to, const std::string& flag, std::vector<std::string>& values,
                         const std::string& type, const std::string& help) {
    to.add_option(flag, values, help + "; may be repeated")->allow_extra_args(false)->type_name(type);
  }

  void add_commit_options(CLI::App& to) {
    repeatable(to, "--tag", arguments.tags, "TAG", "Tag the new version");
    add_expect(to, "is the newest version");
    to.add_flag("--direct", arguments.direct, "Keep what is written out of the page cache");
  }

  void add_expect(CLI::App& to, const std::string& condition) {
    to.add_option("--expect", arguments.expect,
                  cat("Fail unless this ref ", condition, "; 'absent' for none"))
        ->type_name("REF");
  }

  void add_file_choice(CLI::App& to) {
    repeatable(to, "--select", arguments.select, "GLOB", "Only these files of a folder");
    repeatable(to, "--exclude", arguments.exclude, "GLOB", "Not these files or subfolders");
  }

  void add_subtree(CLI::App& to) {
    to.add_option("--subtree", arguments.subtree, "Only this part, such as state_dict, under its own names")
        ->type_name("NAME");
  }

  void add_format(CLI::App& to) {
    add_subtree(to);
    to.add_option("--format", arguments.format, "By default, what the name of OUT suggests")
        ->type_name("FORMAT");
    const auto for_mxnet = [&](CLI::Option* option) {
      return option->group("With --format mxnet, where OUT is a prefix")->each([this](const std::string&) {
        arguments.mxnet_options = true;
      });
    };
    mxnet::ExportOptions& options = arguments.mxnet;
    for_mxnet(add_count(to, "--epoch", options.epoch, "For the name OUT-0000.params"));
    const auto add_path = [&](const std::string& flag, std::optional<std::filesystem::path>& path,
                              const char* help) {
      for_mxnet(to.add_option_function<std::string>(
                    flag, [&path](const std::string& text) { path = text; }, help))
          ->type_name("FILE");
    };
    add_path("--symbol-path", options.symbol_path, "In place of OUT-symbol.json");
    add_path("--params-path", options.params_path, "In place of OUT-0000.params");
    for_mxnet(to.add_flag_callback(
        "--keep-amp-cast", [&options] { options.remove_amp_cast = false; },
        "Keep the casts of mixed precision"));
    for_mxnet(
        to.add_flag("--deduplicate", options.deduplicate, "Write a tied tensor once, under its last name"));
  }

  void add_reading() {
    CLI::App& inspect =
        command("inspect TARGET", run_inspect, Where::anywhere, "Show what a model holds",
                "inspect model.safetensors --filter attn --stats", {{"TARGET", "A file, a folder or a ref"}});
    repeatable(inspect, "--filter", arguments.filters, "TEXT",
               "Only tensors whose names hold this text or match this glob");
    inspect.add_flag("--all", arguments.all, "One row for each tensor, with nothing folded or left out");
    inspect.add_flag("--stats", arguments.stats, "Read the values: min, max, mean, NaN, Inf and a histogram");
    inspect.add_flag("--dot", arguments.dot, "Print the graph for Graphviz instead");

    command("ls", run_ls, Where::anywhere, "List the store's models", "--store /data/models ls");
    command("log NAME", run_log, Where::anywhere, "List a model's versions, newest first", "log gpt2",
            {{"NAME", "A model's name"}});
    CLI::App& diff =
        command("diff A B", run_diff, Where::anywhere, "Show what differs between two models",
                "diff gpt2:v1 gpt2:best --sizes", {{"A", "A file, a folder or a ref"}, {"B", "Another"}});
    diff.add_flag("--sizes", arguments.sizes, "Read the changed tensors, and say how far each has moved");
    diff.add_flag("--all", arguments.all, "One row for each name, with nothing folded");
    command("du", run_du, Where::anywhere, "Show how much space each name takes", "du --json");
    command("tree", run_tree, Where::local, "Show which models share bytes with which", "tree");
    command("verify [TARGET]", run_verify, Where::anywhere, "Check every byte against its hash",
            "verify gpt2:best")
        .add_option("TARGET", arguments.target, "A file, a folder, a ref or a store; by default, everything")
        ->type_name("");
    command("cat REF FILE", run_cat, Where::anywhere, "Print an attached file", "cat gpt2 config.json",
            {{"REF", "The version"}, {"FILE", "The file's name, as inspect lists it"}});
    command("seal REF", run_seal, Where::anywhere, "Print the SHA-256 that pins a version", "seal gpt2:best",
            {{"REF", "The version"}});
  }

  void add_models() {
    CLI::App& import =
        command("import SOURCE NAME", run_import, Where::local,
                "Add a file, a folder or a hub model to the store", "import downloads/gpt2 gpt2 --tag base",
                {{"SOURCE", "A file, a shard index, a folder or hf://ORG/MODEL[@REVISION]"},
                 {"NAME", "The name to commit it under"}});
    add_file_choice(import);
    add_subtree(import);
    repeatable(import, "--metadata", arguments.metadata, "KEY=TEXT", "Set a metadata string");
    add_commit_options(import);

    CLI::App& derive =
        command("derive BASE [NAME]", run_derive, Where::local, "Commit a version with a few changes",
                "derive gpt2 gpt2-tuned --tensors head.safetensors --metadata step=500", {{"BASE", "A ref"}});
    derive.add_option("NAME", arguments.name, "By default, the base's name")->type_name("");
    derive.add_option("--tensors", arguments.tensors, "Replace or add the tensors of this file or ref")
        ->type_name("TARGET");
    repeatable(derive, "--delete", arguments.deletions, "NAME", "Leave out a tensor or a subtree");
    repeatable(derive, "--metadata", arguments.metadata, "KEY=TEXT", "Set a metadata string");
    repeatable(derive, "--file", arguments.files, "NAME=PATH", "Attach a file");
    derive.add_option("--graph", arguments.graph, "Set the graph from MXNet's symbol JSON")
        ->type_name("FILE");
    add_commit_options(derive);

    add_format(
        command("export REF OUT", run_export, Where::anywhere, "Write a version as a file or a folder",
                "export gpt2:best gpt2.safetensors",
                {{"REF", "The version"}, {"OUT", "A file, which is replaced, or a new or empty folder"}}));
    CLI::App& checkout = command("checkout REF", run_checkout, Where::anywhere,
                                 "Print the path of a read-only copy, made once", "checkout gpt2:live",
                                 {{"REF", "The version"}});
    checkout
        .add_option("--format", arguments.format,
                    "By default a folder, unless it came from one GGUF or ONNX file")
        ->type_name("FORMAT");
    checkout
        .add_option("--cache-dir", arguments.cache_dir, "Keep the copy here, where gc and du do not look")
        ->type_name("DIR");
    CLI::App& convert =
        command("convert IN OUT", run_convert, Where::local, "Write a file or a folder in another format",
                "convert model.safetensors model.mstore",
                {{"IN", "A file, a shard index or a folder"},
                 {"OUT", "A file, which is replaced, or a new or empty folder"}});
    add_format(convert);
    convert.add_flag("--quantize", arguments.quantize,
                     "Store matrices as per-row int8, and report size and error");
    add_file_choice(convert);
  }

  /// The remote, then the refs.
  CLI::App& transfer(const std::string& synopsis, Run run, const std::string& summary,
                     const std::string& example, const char* remote_help) {
    CLI::App& added = command(synopsis, run, Where::local, summary, example, {{"REMOTE", remote_help}});
    added.add_option("REF", arguments.many, "One or more versions; a tag that is named moves too")
        ->required()
        ->type_name("");
    added.add_flag("--all", arguments.all, "Every version and tag of each name");
    return added;
  }

  void add_transfers() {
    command("cp REF... OTHER_STORE", run_cp, Where::local,
            "Copy versions to another store, sending only what it lacks",
            "cp gpt2:best bert /mnt/backup/models")
        .add_option("REF", arguments.many, "One or more refs, then the other store's directory")
        ->required()
        ->type_name("");

    CLI::App& push =
        transfer("push REMOTE REF...", run_push, "Send versions to a remote, and only what it lacks",
                 "push s3://models/team gpt2:best", "s3://BUCKET/PREFIX or a folder");
    push.add_option("--base", arguments.base,
                    "Code deltas against this model of the remote; by default, one is found")
        ->type_name("REF");
    push.add_flag("--no-base", arguments.no_base, "Compress, but make no deltas");
    push.add_flag("--raw", arguments.raw, "Send the bytes as they are");
    add_expect(push, "of the remote holds the tag there or, with no tag, is the newest");

    CLI::App& pull = transfer(
        "pull REMOTE REF...", run_pull, "Fetch versions from a remote, and only what the store lacks",
        "pull s3://models/team gpt2:live --follow", "s3://BUCKET/PREFIX, a folder or an http(s):// address");
    pull.add_option("--as", arguments.name, "The name to give them in the store")->type_name("NAME");
    pull.add_flag("--verify", arguments.verify,
                  "Check what the store has already, and fetch what is damaged");
    pull.add_flag("--follow", arguments.follow, "Go on, and pull each version that the refs come to name");
    add_duration(pull, "--interval", arguments.interval, BareNumber::seconds,
                 "Between two looks of --follow; 2s by default");
  }

  void add_history() {
    CLI::App& tag = command("tag REF TAG", run_tag, Where::anywhere, "Name a version, or move a tag",
                            "tag gpt2:v7 best", {{"REF", "The version"}, {"TAG", "The tag"}});
    add_expect(tag, "holds the tag now");
    command("untag NAME TAG", run_untag, Where::anywhere, "Remove a tag", "untag gpt2 best",
            {{"NAME", "A model's name"}, {"TAG", "The tag"}});
    CLI::App& promote =
        command("promote REF TAG", run_promote, Where::anywhere, "Move a tag, and remember where it was",
                "promote gpt2:v7 live", {{"REF", "The version"}, {"TAG", "The tag"}});
    add_count(promote, "--keep", arguments.keep,
              "How many former holders to keep, as TAG~1 and so on; 3 by default");
    add_expect(promote, "holds the tag now");
    command("rollback NAME:TAG", run_rollback, Where::anywhere, "Undo the last promote", "rollback gpt2:live",
            {{"REF", "The name and the tag, as NAME:TAG"}});
    command("rm REF", run_rm, Where::anywhere, "Remove a version; gc frees its bytes", "rm gpt2:v3",
            {{"REF", "The version, or with --all a name"}})
        .add_flag("--all", arguments.all, "Remove every version of the name");
    CLI::App& prune =
        command("prune NAME --keep N", run_prune, Where::anywhere, "Remove old, untagged versions",
                "prune gpt2 --keep 3", {{"NAME", "A model's name"}});
    add_count(prune, "--keep", arguments.keep,
              "How many of the newest versions to keep; with --older-than, 1 by default");
    add_duration(prune, "--older-than", arguments.older_than, BareNumber::refused,
                 "Spare the versions that are younger than this, as in 7d");
    prune.add_flag("-n,--dry-run", arguments.dry_run, "Only say what it would remove");
  }

  void add_upkeep() {
    CLI::App& gc = command("gc", run_gc, Where::anywhere, "Free the bytes that no version uses", "gc -n");
    gc.add_flag("-n,--dry-run", arguments.dry_run, "Only say what it would free");
    gc.add_flag("--no-repack", arguments.no_repack, "Copy nothing, and free only what is wholly unused");
    add_count(gc, "--wait", arguments.wait_seconds, "How long to wait for other writers; 30 by default")
        ->type_name("SECONDS");
    add_duration(gc, "--grace", arguments.grace, BareNumber::seconds,
                 "With --remote: how long bytes outlive their last use; 24h by default");
  }
};

}  // namespace

std::variant<Invocation, int> parse_command_line(int argc, char** argv) {
  Grammar grammar;
  try {
    grammar.app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return grammar.app.exit(help);
  } catch (const CLI::ParseError& error) {
    for (const std::string& line : grammar.explain(error)) complain(line);
    return bad_usage;
  }
  if (grammar.invocation.run != nullptr) return grammar.invocation;
  std::fputs(grammar.app.help().c_str(), stderr);
  return bad_usage;
}

}  // namespace mstore::cli
