#pragma once

#include <string>

// The name that a function has after the headers' macros: cuMemAlloc is cuMemAlloc_v2.
#define GRADKEEL_SYMBOL_TEXT(name) #name
#define GRADKEEL_SYMBOL(name) GRADKEEL_SYMBOL_TEXT(name)

// A member of a function table, which must have a SharedLibrary called `library` before it.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GRADKEEL_LOADED(name) decltype(&::name) name = library.find<decltype(&::name)>(GRADKEEL_SYMBOL(name))

namespace gradkeel::gpu {

// A library that is loaded at run time, so that one program starts with or without it. It is never unloaded.
class SharedLibrary {
 public:
  // Throws Error with the loader's reason and the remedy.
  SharedLibrary(std::string name, std::string remedy);

  // Throws Error if the library is too old to have the function.
  template <typename Function>
  Function find(const char* symbol) const {
    return reinterpret_cast<Function>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::string name_;
  std::string remedy_;
  void* handle_;
};

}  // namespace gradkeel::gpu
