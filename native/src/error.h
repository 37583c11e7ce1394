// Inside the library a failure is an exception. api.cpp turns it into a status.
#pragma once

#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "vkdelegate.h"

namespace vkd {

struct Error : std::runtime_error {
  Error(vkd_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  vkd_status status;
};

// A part of a message: text, or a number.
struct Phrase {
  Phrase(const char* words) : text(words) {}
  Phrase(std::string words) : text(std::move(words)) {}
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Phrase(Number number) : text(std::to_string(number)) {}
  std::string text;
};

std::string text(std::initializer_list<Phrase> phrases);
std::string join(const std::vector<std::string>& items, const char* separator);

[[noreturn]] void fail(vkd_status status, std::initializer_list<Phrase> message);
[[noreturn]] void damaged(const std::string& symptom);

inline void check_file(bool is_sound, const char* symptom) {
  if (!is_sound) damaged(symptom);
}

// Runs `action`. If that fails, `report` gets the message, and must not throw.
template <typename Action, typename Report>
vkd_status status_of(const Action& action, const Report& report) noexcept {
  try {
    action();
    return VKD_OK;
  } catch (const Error& error) {
    report(error.what());
    return error.status;
  } catch (const std::bad_alloc&) {
    report("the host has run out of memory. Close other programs, or export with smaller shapes");
    return VKD_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    report(error.what());
    return VKD_FAILED;
  }
}

}  // namespace vkd
