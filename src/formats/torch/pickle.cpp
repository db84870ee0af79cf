#include "formats/torch/pickle.hpp"

#include <algorithm>
#include <map>

#include "mstore/limits.hpp"

namespace mstore::torch {

class PickleMachine {
 public:
  PickleMachine(Pickle& pickle, ByteCursor& cursor) : pickle_(pickle), cursor_(cursor) {}

  const PickleNode* run() {
    for (std::size_t steps = 0; steps < most_opcodes; ++steps) {
      const auto opcode = static_cast<Op>(cursor_.number<std::uint8_t>());
      if (opcode == Op::stop) return pop();
      if (!push_literal(opcode) && !build_container(opcode) && !move_values(opcode)) record_object(opcode);
    }
    throw Unholdable("its pickle passes the limit of ", most_opcodes, " opcodes; save large data as tensors");
  }

 private:
  using Kind = PickleNode::Kind;

  static constexpr std::size_t most_opcodes = limits::tree_nodes;
  static constexpr std::size_t longest_global = 256;
  static constexpr std::size_t most_globals = 65536;

  /// Named as in Python's pickletools.
  enum class Op : std::uint8_t {
    mark = '(',
    stop = '.',
    pop = '0',
    pop_mark = '1',
    dup = '2',
    binbytes = 'B',
    short_binbytes = 'C',
    binfloat = 'G',
    binint = 'J',
    binint1 = 'K',
    binint2 = 'M',
    none = 'N',
    binpersid = 'Q',
    reduce = 'R',
    binstring = 'T',
    short_binstring = 'U',
    binunicode = 'X',
    append = 'a',
    build = 'b',
    global = 'c',
    appends = 'e',
    binget = 'h',
    long_binget = 'j',
    binput = 'q',
    long_binput = 'r',
    setitem = 's',
    tuple = 't',
    setitems = 'u',
    empty_tuple = ')',
    empty_list = ']',
    empty_dict = '}',
    proto = 0x80,
    newobj = 0x81,
    tuple1 = 0x85,
    tuple2 = 0x86,
    tuple3 = 0x87,
    newtrue = 0x88,
    newfalse = 0x89,
    long1 = 0x8a,
    long4 = 0x8b,
    short_binunicode = 0x8c,
    binunicode8 = 0x8d,
    binbytes8 = 0x8e,
    empty_set = 0x8f,
    additems = 0x90,
    frozenset = 0x91,
    newobj_ex = 0x92,
    stack_global = 0x93,
    memoize = 0x94,
    frame = 0x95,
    bytearray8 = 0x96,
  };

  bool push_literal(Op opcode) {
    switch (opcode) {
      case Op::none: return push({Kind::none});
      case Op::newtrue: return push({Kind::boolean, 1});
      case Op::newfalse: return push({Kind::boolean, 0});
      case Op::binint: return push({Kind::integer, cursor_.number<std::int32_t>()});
      case Op::binint1: return push({Kind::integer, cursor_.number<std::uint8_t>()});
      case Op::binint2: return push({Kind::integer, cursor_.number<std::uint16_t>()});
      case Op::long1: return push_long(cursor_.counted<std::uint8_t>());
      case Op::long4: return push_long(cursor_.counted<std::uint32_t>());
      case Op::binfloat:
        return push(
            {Kind::real, static_cast<std::int64_t>(__builtin_bswap64(cursor_.number<std::uint64_t>()))});
      case Op::short_binunicode: return push({Kind::text, 0, cursor_.counted<std::uint8_t>()});
      case Op::binunicode: return push({Kind::text, 0, cursor_.counted<std::uint32_t>()});
      case Op::binunicode8: return push({Kind::text, 0, cursor_.counted<std::uint64_t>()});
      case Op::short_binbytes: return push({Kind::bytes, 0, cursor_.counted<std::uint8_t>()});
      case Op::binbytes: return push({Kind::bytes, 0, cursor_.counted<std::uint32_t>()});
      case Op::binbytes8:
      case Op::bytearray8: return push({Kind::bytes, 0, cursor_.counted<std::uint64_t>()});
      case Op::short_binstring: return push({Kind::text_or_bytes, 0, cursor_.counted<std::uint8_t>()});
      case Op::binstring: return push({Kind::text_or_bytes, 0, cursor_.counted<std::uint32_t>()});
      default: return false;
    }
  }

  bool build_container(Op opcode) {
    switch (opcode) {
      case Op::empty_list: return push({Kind::list});
      case Op::empty_dict: return push({Kind::dict});
      case Op::empty_set: return push({Kind::set});
      case Op::empty_tuple: return push({Kind::tuple});
      case Op::tuple1: return push({.kind = Kind::tuple, .items = pop_many(1)});
      case Op::tuple2: return push({.kind = Kind::tuple, .items = pop_many(2)});
      case Op::tuple3: return push({.kind = Kind::tuple, .items = pop_many(3)});
      case Op::tuple: return push({.kind = Kind::tuple, .items = pop_to_mark()});
      case Op::frozenset: return push({.kind = Kind::set, .items = pop_to_mark()});
      case Op::append: return extend(Kind::list, pop_many(1));
      case Op::appends: return extend(Kind::list, pop_to_mark());
      case Op::additems: return extend(Kind::set, pop_to_mark());
      case Op::setitem: return extend(Kind::dict, pop_many(2));
      case Op::setitems: return extend(Kind::dict, pop_to_mark());
      default: return false;
    }
  }

  bool move_values(Op opcode) {
    switch (opcode) {
      case Op::proto: cursor_.take(1); break;
      case Op::frame: cursor_.take(8); break;
      case Op::mark: marks_.push_back(stack_.size()); break;
      case Op::pop: pop(); break;
      case Op::pop_mark: pop_to_mark(); break;
      case Op::dup: stack_.push_back(top()); break;
      case Op::binput: remember(cursor_.number<std::uint8_t>()); break;
      case Op::long_binput: remember(cursor_.number<std::uint32_t>()); break;
      case Op::memoize: remember(memo_.size()); break;
      case Op::binget: recall(cursor_.number<std::uint8_t>()); break;
      case Op::long_binget: recall(cursor_.number<std::uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  void record_object(Op opcode) {
    if (opcode == Op::global) {
      const std::string_view module = line();
      push_global(module, line());
    } else if (opcode == Op::stack_global) {
      const std::vector<PickleNode*> names = pop_many(2);
      push_global(names[0]->text, names[1]->text);
    } else if (opcode == Op::reduce || opcode == Op::newobj || opcode == Op::newobj_ex) {
      const std::vector<PickleNode*> call = pop_many(opcode == Op::newobj_ex ? 3 : 2);
      // What another call returned has no name, and so matches nothing that is allowed.
      push({.kind = Kind::call,
            .text = call[0]->kind == Kind::global ? call[0]->text : "",
            .arguments = call[1]});
    } else if (opcode == Op::build) {
      const PickleNode* state = pop();
      if (top()->kind != Kind::call) fail("sets the state of a plain value");
      top()->state = state;
    } else if (opcode == Op::binpersid) {
      push({.kind = Kind::persistent, .arguments = pop()});
    } else {
      throw Unholdable("its pickle has the opcode ", static_cast<unsigned>(opcode), " at offset ",
                       cursor_.position() - 1, ", which torch.save does not write with protocols 2 to 5; ",
                       "copy it again, or save it with the default protocol");
    }
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw Malformed("its pickle ", cause, " at offset ", cursor_.position());
  }

  bool push(PickleNode node) {
    stack_.push_back(&pickle_.nodes_.emplace_back(std::move(node)));
    return true;
  }

  bool push_long(std::string_view bytes) {
    if (bytes.size() > 8) return push({Kind::big_integer, 0, bytes});
    std::string extended(bytes);
    extended.resize(8, !bytes.empty() && (bytes.back() & 0x80) != 0 ? '\xff' : '\0');
    return push({Kind::integer, load_unaligned<std::int64_t>(extended.data())});
  }

  void push_global(std::string_view module, std::string_view name) {
    // Python 2 and NumPy 1 had other names for these.
    if (module == "__builtin__") module = "builtins";
    if (module == "numpy.core.multiarray") module = "numpy._core.multiarray";
    if (module == "numpy.core.numeric") module = "numpy._core.numeric";
    std::set<std::string>& names = pickle_.global_names_;
    push({Kind::global, 0,
          *names.insert(cat(module.substr(0, longest_global), ".", name.substr(0, longest_global))).first});
    if (names.size() > most_globals)
      throw Unholdable("its pickle passes the limit of ", most_globals, " classes and functions");
  }

  std::string_view line() {
    // Doubling, so that a short line does not read the storages that follow the pickle.
    std::string_view ahead = cursor_.rest().head(64);
    while (ahead.find('\n') == std::string_view::npos && ahead.size() < cursor_.rest().size())
      ahead = cursor_.rest().head(2 * ahead.size());
    const std::string_view text = cursor_.take(std::min(ahead.find('\n'), ahead.size()));
    cursor_.take(1);
    return text;
  }

  void require(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) fail("runs out of values");
  }
  PickleNode* top() const {
    require(1);
    return stack_.back();
  }
  PickleNode* pop() { return pop_many(1)[0]; }
  std::vector<PickleNode*> pop_many(std::size_t count) {
    require(count);
    std::vector<PickleNode*> taken(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return taken;
  }
  std::vector<PickleNode*> pop_to_mark() {
    if (marks_.empty()) fail("lacks a mark");
    std::vector<PickleNode*> taken = pop_many(stack_.size() - marks_.back());
    marks_.pop_back();
    return taken;
  }

  bool extend(Kind kind, const std::vector<PickleNode*>& items) {
    PickleNode& target = *top();
    if ((target.kind != kind && target.kind != Kind::call) || (kind == Kind::dict && items.size() % 2 != 0))
      fail("adds items to something that cannot take them");
    target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  void remember(std::size_t index) { memo_[index] = top(); }
  void recall(std::size_t index) {
    const auto found = memo_.find(index);
    if (found == memo_.end()) fail("refers to a value that it never stored");
    stack_.push_back(found->second);
  }

  Pickle& pickle_;
  ByteCursor& cursor_;
  std::vector<PickleNode*> stack_;
  std::vector<std::size_t> marks_;
  /// Ordered, because a file chooses the keys and could make them collide in a hash table.
  std::map<std::size_t, PickleNode*> memo_;
};

Pickle::Pickle(ByteCursor& cursor) {
  const std::uint64_t start = cursor.position();
  root_ = PickleMachine(*this, cursor).run();
  size_ = cursor.position() - start;
}

}  // namespace mstore::torch
