// Apart from engine.cc, so that a program which only asks for the version does not link the kernels.
#include "attnd/runtime/engine.h"

namespace attnd {

const char* version() { return ATTND_VERSION; }

}  // namespace attnd
