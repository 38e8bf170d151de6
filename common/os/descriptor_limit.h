// Raises the soft limit on open files, which is often 1,024 where the hard one is far higher.
//
// The launcher, `gradkeel run` and the sidecar call it on their main thread. Children keep the limit that
// they would have had, since some programs use select(), or close every descriptor up to the limit.
#pragma once

namespace gradkeel {

// To the hard limit. Children get more than they had only if they need it to connect to so many ranks.
void raise_descriptor_limit(int ranks = 0);

// For a child, between fork and exec.
void set_childs_descriptor_limit();

}  // namespace gradkeel
