#include "formats/torch/pickle.hpp"

#include <algorithm>
#include <map>

namespace mstore::torch {

class PickleMachine {
 public:
  PickleMachine(Pickle& pickle, ByteCursor& cursor) : pickle_(pickle), cursor_(cursor) {}

  const PickleNode* run(const OpcodeLimit& limit) {
    for (std::size_t steps = 0; steps < limit.most; ++steps) {
      const auto opcode = static_cast<Op>(cursor_.number<std::uint8_t>());
      if (opcode == Op::stop) return pop();
      if (!push_literal(opcode) && !build_container(opcode) && !move_values(opcode)) record_object(opcode);
    }
    throw Unholdable("its pickle passes the limit of ", limit.most, " opcodes; ", limit.advice);
  }

 private:
  using Kind = PickleNode::Kind;

  static constexpr std::size_t longest_global = 256;
  static constexpr std::size_t most_globals = 65536;
  /// Python's own limit, since reading them takes quadratic time.
  static constexpr std::size_t most_digits = 4300;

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
    decimal_int = 'I',
    binint = 'J',
    binint1 = 'K',
    decimal_long = 'L',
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
    inst = 'i',
    long_binget = 'j',
    obj = 'o',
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
    ext1 = 0x82,
    ext2 = 0x83,
    ext4 = 0x84,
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
      case Op::newtrue: return push({.kind = Kind::boolean, .number = 1});
      case Op::newfalse: return push({.kind = Kind::boolean, .number = 0});
      case Op::binint: return push({.kind = Kind::integer, .number = cursor_.number<std::int32_t>()});
      case Op::binint1: return push({.kind = Kind::integer, .number = cursor_.number<std::uint8_t>()});
      case Op::binint2: return push({.kind = Kind::integer, .number = cursor_.number<std::uint16_t>()});
      case Op::decimal_int:
      case Op::decimal_long: return push_decimal(line());
      case Op::long1: return push_long(cursor_.counted<std::uint8_t>());
      case Op::long4: return push_long(cursor_.counted<std::uint32_t>());
      case Op::binfloat:
        return push(
            {.kind = Kind::real,
             .number = static_cast<std::int64_t>(__builtin_bswap64(cursor_.number<std::uint64_t>()))});
      case Op::short_binunicode: return push({.kind = Kind::text, .text = cursor_.counted<std::uint8_t>()});
      case Op::binunicode: return push({.kind = Kind::text, .text = cursor_.counted<std::uint32_t>()});
      case Op::binunicode8: return push({.kind = Kind::text, .text = cursor_.counted<std::uint64_t>()});
      case Op::short_binbytes: return push({.kind = Kind::bytes, .text = cursor_.counted<std::uint8_t>()});
      case Op::binbytes: return push({.kind = Kind::bytes, .text = cursor_.counted<std::uint32_t>()});
      case Op::binbytes8:
      case Op::bytearray8: return push({.kind = Kind::bytes, .text = cursor_.counted<std::uint64_t>()});
      case Op::short_binstring:
        return push({.kind = Kind::text_or_bytes, .text = cursor_.counted<std::uint8_t>()});
      case Op::binstring:
        return push({.kind = Kind::text_or_bytes, .text = cursor_.counted<std::uint32_t>()});
      default: return false;
    }
  }

  bool build_container(Op opcode) {
    switch (opcode) {
      case Op::empty_list: return push({Kind::list});
      case Op::empty_dict: return push({.kind = Kind::dict, .is_keyed = true});
      case Op::empty_set: return push({Kind::set});
      case Op::empty_tuple: return push({Kind::tuple});
      case Op::tuple1: return push({.kind = Kind::tuple, .items = pop_many(1)});
      case Op::tuple2: return push({.kind = Kind::tuple, .items = pop_many(2)});
      case Op::tuple3: return push({.kind = Kind::tuple, .items = pop_many(3)});
      case Op::tuple: return push({.kind = Kind::tuple, .items = pop_to_mark()});
      case Op::frozenset: return push({.kind = Kind::frozenset, .items = pop_to_mark()});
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
      case Op::memoize: remember(memo_.size() + sparse_memo_.size()); break;
      case Op::binget: recall(cursor_.number<std::uint8_t>()); break;
      case Op::long_binget: recall(cursor_.number<std::uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  void record_object(Op opcode) {
    switch (opcode) {
      case Op::global: return push_named_global();
      case Op::stack_global: {
        const std::vector<PickleNode*> names = pop_many(2);
        return push_global(names[0]->text, names[1]->text);
      }
      case Op::ext1: return push_extension(cursor_.number<std::uint8_t>());
      case Op::ext2: return push_extension(cursor_.number<std::uint16_t>());
      case Op::ext4: return push_extension(cursor_.number<std::uint32_t>());
      case Op::reduce:
      case Op::newobj: {
        const std::vector<PickleNode*> call = pop_many(2);
        return push_call(call[0], call[1], opcode == Op::newobj);
      }
      case Op::newobj_ex: return push_call_with_keywords(pop_many(3));
      case Op::inst: {
        PickleNode* arguments = tuple_of(pop_to_mark());
        push_named_global();
        return push_call(pop(), arguments, arguments->items.empty());
      }
      case Op::obj: return push_old_instance(pop_to_mark());
      case Op::build: return set_state(pop());
      case Op::binpersid: return push_persistent(pop());
      default:
        throw Unholdable("its pickle has the opcode ", static_cast<unsigned>(opcode), " at offset ",
                         cursor_.position() - 1, ", which torch.save does not write with protocols 1 to 5; ",
                         "copy it again, or save it with the default protocol");
    }
  }

  PickleNode* tuple_of(std::vector<PickleNode*> items) {
    push({.kind = Kind::tuple, .items = std::move(items)});
    return pop();
  }

  void push_call(PickleNode* callee, PickleNode* arguments, bool is_new) {
    const std::vector<PickleNode*>& given = arguments->items;
    if (callee->kind != Kind::global) {
      push({.kind = Kind::call, .text = "mstore.call", .arguments = tuple_of({callee, arguments})});
    } else if (callee->text == "copyreg._reconstructor" && given.size() == 3 &&
               given[0]->kind == Kind::global) {
      // Protocol 1 makes an instance from its class, its built-in base, and its value as that base.
      const bool holds = given[2]->kind == Kind::dict || given[2]->kind == Kind::list;
      const bool bare = holds || given[2]->kind == Kind::none;
      push({.kind = Kind::call,
            .is_new = true,
            .text = given[0]->text,
            .arguments = bare ? tuple_of({}) : tuple_of({given[2]}),
            .base = holds ? given[2] : nullptr});
    } else {
      push({.kind = Kind::call, .is_new = is_new, .text = callee->text, .arguments = arguments});
    }
  }

  void push_call_with_keywords(const std::vector<PickleNode*>& call) {
    if (call[2]->kind == Kind::dict && call[2]->items.empty()) return push_call(call[0], call[1], true);
    push({.kind = Kind::call, .text = "copyreg.__newobj_ex__", .arguments = tuple_of(call)});
  }

  /// Of one of Python 2's old-style classes, which comes first.
  void push_old_instance(const std::vector<PickleNode*>& call) {
    if (call.empty()) fail("runs out of values");
    push_call(call[0], tuple_of({call.begin() + 1, call.end()}), call.size() == 1);
  }

  void set_state(const PickleNode* state) {
    if (top()->kind != Kind::call) fail("sets the state of a plain value");
    top()->state = state;
  }

  void push_persistent(const PickleNode* id) {
    // The legacy format keeps a module's class with its source.
    if (id->items.size() > 1 && id->items[0]->text == "module" && id->items[1]->kind == Kind::global) {
      stack_.push_back(id->items[1]);
    } else {
      push({.kind = Kind::persistent, .arguments = id});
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
    if (bytes.size() > 8) return push({.kind = Kind::big_integer, .text = bytes});
    std::string extended(bytes);
    extended.resize(8, !bytes.empty() && (bytes.back() & 0x80) != 0 ? '\xff' : '\0');
    return push({.kind = Kind::integer, .number = load_unaligned<std::int64_t>(extended.data())});
  }

  /// Protocol 1 writes booleans and large integers as a line of digits.
  bool push_decimal(std::string_view digits) {
    if (digits == "00" || digits == "01")
      return push({.kind = Kind::boolean, .number = digits == "01" ? 1 : 0});
    if (digits.ends_with('L')) digits.remove_suffix(1);
    const bool negative = digits.starts_with('-');
    if (negative) digits.remove_prefix(1);
    if (digits.empty() || digits.size() > most_digits ||
        digits.find_first_not_of("0123456789") != std::string_view::npos)
      fail("has a malformed integer");
    // In two's complement, with room for the sign: a digit takes less than half a byte.
    std::string& bytes = pickle_.integers_.emplace_back(digits.size() / 2 + 1, '\0');
    for (const char digit : digits) {
      int carry = negative ? '0' - digit : digit - '0';
      for (char& byte : bytes) {
        carry += 10 * static_cast<unsigned char>(byte);
        byte = static_cast<char>(carry);
        carry >>= 8;
      }
    }
    const char sign = (bytes.back() & 0x80) != 0 ? '\xff' : '\0';
    while (bytes.size() > 1 && bytes.back() == sign && ((bytes[bytes.size() - 2] ^ sign) & 0x80) == 0)
      bytes.pop_back();
    return push_long(bytes);
  }

  void push_extension(std::uint32_t code) { push_global("mstore.extension", cat(code)); }

  void push_named_global() {
    const std::string_view module = line();
    push_global(module, line());
  }

  void push_global(std::string_view module, std::string_view name) {
    // Python 2 and NumPy 1 had other names for these.
    if (module == "__builtin__") {
      module = "builtins";
      name = name == "xrange" ? "range" : name == "long" ? "int" : name == "unicode" ? "str" : name;
    }
    if (module == "copy_reg") module = "copyreg";
    if (module == "numpy.core.multiarray") module = "numpy._core.multiarray";
    if (module == "numpy.core.numeric") module = "numpy._core.numeric";
    std::string dotted = cat(module.substr(0, longest_global), ".", name.substr(0, longest_global));
    if (!is_utf8(dotted)) dotted = printable(dotted);
    std::set<std::string>& names = pickle_.global_names_;
    push({.kind = Kind::global, .text = *names.insert(std::move(dotted)).first});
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
    const bool keyed = kind == Kind::dict;
    if ((target.kind != kind && target.kind != Kind::call) || (keyed && items.size() % 2 != 0) ||
        (!target.items.empty() && target.is_keyed != keyed))
      fail("adds items to something that cannot take them");
    target.is_keyed = keyed;
    target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  void remember(std::size_t index) {
    if (index == memo_.size() && sparse_memo_.empty()) memo_.emplace_back();
    (index < memo_.size() ? memo_[index] : sparse_memo_[index]) = top();
  }
  void recall(std::size_t index) {
    if (index < memo_.size()) return stack_.push_back(memo_[index]);
    const auto found = sparse_memo_.find(index);
    if (found == sparse_memo_.end()) fail("refers to a value that it never stored");
    stack_.push_back(found->second);
  }

  Pickle& pickle_;
  ByteCursor& cursor_;
  std::vector<PickleNode*> stack_;
  std::vector<std::size_t> marks_;
  /// While the indexes count up from 0, as Python 3's do.
  std::vector<PickleNode*> memo_;
  /// Ordered, because a file chooses the keys and could make them collide in a hash table.
  std::map<std::size_t, PickleNode*> sparse_memo_;
};

Pickle::Pickle(ByteCursor& cursor, const OpcodeLimit& limit) {
  const std::uint64_t start = cursor.position();
  root_ = PickleMachine(*this, cursor).run(limit);
  size_ = cursor.position() - start;
}

}  // namespace mstore::torch
