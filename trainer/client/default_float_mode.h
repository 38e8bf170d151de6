// Gives the calling thread the default rounding, with subnormals kept and no traps, for as long as it lives.
//
// Ranks make sums on the program's threads, and a program may change that mode on one rank only, as with
// torch.set_flush_denormal. The ranks must still get the same bits.
#pragma once

#include <cfenv>

namespace gradkeel::client {

#ifdef __x86_64__

// Saving the whole environment would take longer than a small sum.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (differs()) __builtin_ia32_ldmxcsr(kDefault);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (differs()) __builtin_ia32_ldmxcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kExceptionFlags = 0x3f;

  bool differs() const { return (saved_ & ~kExceptionFlags) != kDefault; }

  const unsigned saved_ = __builtin_ia32_stmxcsr();
};

#else

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

#endif

}  // namespace gradkeel::client
