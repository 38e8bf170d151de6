// The error of join_sidecar() when the sidecar is there and says no. Unlike one that has yet to listen, it is
// not worth waiting for.
#pragma once

#include "common/error/error.h"

namespace gradkeel {

class RefusedBySidecar : public Error {
 public:
  using Error::Error;
};

}  // namespace gradkeel
