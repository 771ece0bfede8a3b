// Puts every CPU tensor in memory that the server can map too. So a tensor over other memory, such
// as NumPy's, cannot be given to a kernel, and a forked child would overwrite its parent's tensors.
#pragma once

namespace normops::aarch64 {

int tensor_memory_file();

}  // namespace normops::aarch64
