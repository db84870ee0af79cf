#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "base/text.hpp"
#include "commands.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

using Run = int (*)(const Arguments&);

class CommandLine {
 public:
  CommandLine() {
    app.name("mstore");
    app.set_version_flag("--version", "mstore " MSTORE_VERSION);
    app.require_subcommand(0, 1);
    app.footer(
        "A TARGET is a file, a folder or a ref. A ref is NAME, NAME:TAG, NAME:vN or NAME@ID.\n"
        "Exit status: 0 fine; 1 failed, damaged or different; 2 usage.\n\n"
        "Example:\n  mstore import ./gpt2 gpt2 && mstore inspect gpt2");
    add_common(app);
    add_reading();
    add_transfers();
    add_upkeep();
  }

  CLI::App app{"A memory-mapped, zero-copy model store."};
  Arguments arguments;
  Run chosen = nullptr;

 private:
  void add_common(CLI::App& to) {
    to.add_option("--store", arguments.store_path,
                  "The store; by default $MSTORE_DIR, else ~/.local/share/mstore")
        ->type_name("DIR");
    to.add_flag("--json", arguments.json, "Print the result as JSON");
  }

  struct Positional {
    const char* name;
    const char* help;
  };

  CLI::App& command(const std::string& name, Run run, const std::string& summary, const std::string& example,
                    const std::vector<Positional>& positionals = {}) {
    CLI::App& added = *app.add_subcommand(name, summary);
    added.footer("Example:\n  mstore " + example);
    added.callback([this, run] { chosen = run; });
    for (std::size_t i = 0; i < positionals.size(); ++i) {
      added.add_option(positionals[i].name, i == 0 ? arguments.first : arguments.second, positionals[i].help)
          ->required()
          ->type_name("");
    }
    add_common(added);
    return added;
  }

  static void repeatable(CLI::App& to, const std::string& flag, std::vector<std::string>& values,
                         const std::string& type, const std::string& help) {
    to.add_option(flag, values, help + "; may be repeated")->allow_extra_args(false)->type_name(type);
  }

  void add_commit_options(CLI::App& to) {
    repeatable(to, "--tag", arguments.tags, "TAG", "Tag the new version");
    to.add_option("--expect", arguments.expect,
                  "Fail unless this ref is the newest version; 'absent' for none")
        ->type_name("REF");
  }

  void add_format(CLI::App& to) {
    to.add_option("--format", arguments.format, "By default, what the name of OUT suggests")
        ->type_name("NAME");
    const auto for_mxnet = [&](CLI::Option* option) {
      return option->group("With --format mxnet, where OUT is a prefix")->each([this](const std::string&) {
        arguments.mxnet_options = true;
      });
    };
    mxnet::ExportOptions& options = arguments.mxnet;
    for_mxnet(to.add_option("--epoch", options.epoch, "For the name OUT-0000.params"))
        ->check(CLI::Range(std::int64_t{0}, INT64_MAX).description(""))
        ->type_name("N");
    const auto add_path = [&](const std::string& flag, std::optional<std::filesystem::path>& path,
                              const char* help) {
      for_mxnet(to.add_option_function<std::string>(
                    flag, [&path](const std::string& text) { path = text; }, help))
          ->type_name("FILE");
    };
    add_path("--symbol-path", options.symbol_path, "In place of OUT-symbol.json");
    add_path("--params-path", options.params_path, "In place of OUT-0000.params");
    for_mxnet(to.add_flag("--remove-amp-cast,!--keep-amp-cast,!--no-remove-amp-cast", options.remove_amp_cast,
                          "Bypass the casts of mixed precision, which is the default, or keep them"));
    for_mxnet(
        to.add_flag("--deduplicate", options.deduplicate, "Write a tied tensor once, under its last name"));
  }

  void add_reading() {
    CLI::App& inspect =
        command("inspect", run_inspect, "Show what a model holds",
                "inspect model.safetensors --filter attn --stats", {{"TARGET", "A file, a folder or a ref"}});
    repeatable(inspect, "-f,--filter", arguments.filters, "TEXT",
               "Only tensors whose names hold this text or match this glob");
    inspect.add_flag("-a,--all", arguments.all, "One row for each tensor, with nothing folded or left out");
    inspect.add_flag("--stats", arguments.stats, "Read the values: min, max, mean, NaN, Inf and a histogram");
    inspect.add_flag("--dot", arguments.dot, "Print the graph for Graphviz instead");

    command("ls", run_ls, "List the store's models", "--store /data/models ls");
    command("log", run_log, "List a model's versions, newest first", "log gpt2",
            {{"NAME", "A model's name"}});
    command("diff", run_diff, "Show what differs between two models", "diff gpt2:v1 gpt2:best --sizes",
            {{"A", "A file, a folder or a ref"}, {"B", "Another"}})
        .add_flag("--sizes", arguments.sizes, "Read the changed tensors, and say how far each has moved");
    command("du", run_du, "Show what each name takes on disk", "du --json");
    command("verify", run_verify, "Check every byte against its hash", "verify gpt2:best")
        .add_option("TARGET", arguments.first, "A file, a folder or a ref; by default, the whole store")
        ->type_name("");
  }

  void add_transfers() {
    CLI::App& import =
        command("import", run_import, "Add a file or a folder to the store", "import ./gpt2 gpt2 --tag base",
                {{"SOURCE", "A file, a shard index or a folder"}, {"NAME", "The name to commit it under"}});
    repeatable(import, "--select", arguments.select, "GLOB", "Only these files of a folder");
    add_commit_options(import);

    CLI::App& derive =
        command("derive", run_derive, "Commit a version with a few changes",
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

    add_format(command("export", run_export, "Write a version as a file or a folder",
                       "export gpt2:best gpt2.safetensors",
                       {{"REF", "The version"}, {"OUT", "A file, or a new or empty folder"}}));
    CLI::App& convert =
        command("convert", run_convert, "Write a file or a folder in another format",
                "convert model.safetensors model.mstore",
                {{"IN", "A file, a shard index or a folder"}, {"OUT", "A file, or a new or empty folder"}});
    add_format(convert);
    convert.add_flag("--quantize", arguments.quantize,
                     "Store matrices as per-row int8, and report size and error");
    repeatable(convert, "--select", arguments.select, "GLOB", "Only these files of a folder");

    command("cp", run_cp, "Copy versions to another store, sending only what it lacks",
            "cp gpt2:best bert /mnt/backup/models")
        .add_option("REF", arguments.many, "One or more refs, then the other store's directory")
        ->required()
        ->expected(2, -1)
        ->type_name("");
  }

  void add_upkeep() {
    command("tag", run_tag, "Name a version, or move a tag", "tag gpt2:v7 best",
            {{"REF", "The version"}, {"TAG", "The tag"}});
    command("untag", run_untag, "Remove a tag", "untag gpt2 best",
            {{"NAME", "A model's name"}, {"TAG", "The tag"}});
    command("rm", run_rm, "Remove a version; gc frees its bytes", "rm gpt2:v3",
            {{"REF", "The version, or with --all a name"}})
        .add_flag("--all", arguments.all, "Remove every version of the name");
    command("prune", run_prune, "Remove old, untagged versions", "prune gpt2 --keep 3",
            {{"NAME", "A model's name"}})
        .add_option("--keep", arguments.keep, "How many of the newest versions to keep")
        ->required()
        ->check(CLI::Range(0, INT32_MAX).description(""))
        ->type_name("N");
    CLI::App& gc = command("gc", run_gc, "Free the bytes that no version uses", "gc -n");
    gc.add_flag("-n,--dry-run", arguments.dry_run, "Only say what it would free");
    gc.add_option("--wait", arguments.wait, "How long to wait for other writers; 30 by default")
        ->check(CLI::Range(0.0, 1e6).description(""))
        ->type_name("SECONDS");
  }
};

int fail(const std::string& message, int status) {
  std::fprintf(stderr, "mstore: %s\n", printable(message).c_str());
  return status;
}

int run(int argc, char** argv) {
  CommandLine line;
  try {
    line.app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? line.app.exit(error) : fail(cat(error.what(), "; see --help"), 2);
  }
  if (line.chosen == nullptr) {
    std::fputs(line.app.help().c_str(), stderr);
    return 2;
  }
  const Console console;
  const int status = line.chosen(line.arguments);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw SystemError(errno, "write", "standard output");
  return status;
}

}  // namespace
}  // namespace mstore::cli

int main(int argc, char** argv) {
  using namespace mstore::cli;
  try {
    return run(argc, argv);
  } catch (const Interrupted& interrupted) {
    std::raise(interrupted.signal);
    return 128 + interrupted.signal;
  } catch (const mstore::ArgumentError& error) {
    return fail(error.what(), 2);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", 1);
  } catch (const std::exception& error) {
    return fail(error.what(), 1);
  }
}
