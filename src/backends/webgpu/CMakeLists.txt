find_library(WGPU_LIBRARY wgpu_native REQUIRED)
find_path(WGPU_INCLUDE_DIR wgpu.h REQUIRED)

whelp_backend(webgpu ${WGPU_LIBRARY})
target_include_directories(whelp_webgpu SYSTEM PRIVATE ${WGPU_INCLUDE_DIR})
whelp_embed(whelp_webgpu shaders shaders/*.wgsl)
