#pragma once

#include <initializer_list>
#include <memory>
#include <string_view>
#include <utility>

// Perl's macros break other headers, so a file includes this one last.
// clang-format off
#include <EXTERN.h>
#include <perl.h>
#include <XSUB.h>
// clang-format on

// A short name of Perl's, which is also a member of `Record`.
#undef form

namespace mstore::host {

/// One counted reference to a Perl value.
class Sv {
 public:
  Sv() = default;
  /// Takes over a new reference.
  explicit Sv(SV* owned) : sv_(owned) {}
  static Sv borrow(SV* scalar) { return Sv(SvREFCNT_inc(scalar)); }
  Sv(Sv&& other) noexcept : sv_(other.release()) {}
  Sv& operator=(Sv&& other) noexcept {
    std::swap(sv_, other.sv_);
    return *this;
  }
  ~Sv() { SvREFCNT_dec(sv_); }

  operator SV*() const { return sv_; }
  SV* get() const { return sv_; }
  SV* release() { return std::exchange(sv_, nullptr); }
  /// For C++ to keep. Dropped on another thread or after its interpreter has ended, it frees nothing.
  std::shared_ptr<SV> share() &&;

 private:
  SV* sv_ = nullptr;
};

/// What Perl code died with, on its way through C++.
struct PerlError {
  std::shared_ptr<SV> thrown;
};

/// Calls in scalar context, and throws `PerlError` if the code dies. `$@` is left as it was.
Sv call(SV* code, std::initializer_list<SV*> arguments);
Sv call(const char* function, std::initializer_list<SV*> arguments);

inline Sv text_scalar(std::string_view text) {
  Sv made(newSVpvn(text.empty() ? "" : text.data(), text.size()));
  if (!is_utf8_invariant_string(reinterpret_cast<const U8*>(SvPVX(made.get())), text.size()))
    SvUTF8_on(made.get());
  return made;
}

inline HV* hash_in(SV* reference) {
  return reference != nullptr && SvROK(reference) && SvTYPE(SvRV(reference)) == SVt_PVHV
             ? MUTABLE_HV(SvRV(reference))
             : nullptr;
}

/// Null if there is no hash, or the key has no defined value.
inline SV* field(HV* hash, std::string_view key) {
  SV** found = hash != nullptr ? hv_fetch(hash, key.data(), static_cast<I32>(key.size()), 0) : nullptr;
  return found != nullptr && SvOK(*found) ? *found : nullptr;
}

inline void set_field(HV* hash, std::string_view key, Sv value) {
  hv_store(hash, key.data(), static_cast<I32>(key.size()), value.release(), 0);
}

}  // namespace mstore::host
