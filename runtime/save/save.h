// Engine::save and Engine::restore. docs/file-format.md describes what they write and read.
#pragma once

#include "attnd/runtime/engine_state.h"

namespace attnd::save {

Result<Contents> save(EngineState& engine, const Sink& sink, std::optional<Handle> only);
Result<Contents> restore(EngineState& engine, const Source& source, std::optional<Handle> into,
                         const Confirmation& confirm);

}  // namespace attnd::save
