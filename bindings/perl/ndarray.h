#pragma once

// PDL's core API, whose headers compile only as C. Dimensions are in PDL's order, and strides in elements.
// A function that returns text has failed, unless the text is null.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct sv;

struct mstore_ndarray {
  /// NumPy's spelling; null for a type that mstore lacks.
  const char* type;
  /// The first element, and the allocation that it lies in.
  void* data;
  const void* allocation;
  int64_t rank;
  const int64_t* dims;
  const int64_t* strides;
};

/// Call first. It fails if the running PDL is not the one that the module was built for.
const char* mstore_pdl_connect(void);

const char* mstore_pdl_describe(struct sv* ndarray, struct mstore_ndarray* out);

/// A new scalar. While it lives, the memory that `mstore_pdl_describe` has just found is neither freed nor
/// moved: PDL refuses to resize or convert it in place.
struct sv* mstore_pdl_pin(struct sv* ndarray);

/// A reference to the header hash of the ndarray, or of the one that it is a view of, `generation` steps up.
/// False if there are not that many steps.
bool mstore_pdl_header(struct sv* ndarray, int generation, struct sv** header);
/// Takes over the reference.
void mstore_pdl_set_header(struct sv* ndarray, struct sv* header);

/// Makes `out` an ndarray over contiguous memory. `mstore_pdl_release(owner)` is called exactly once: when
/// the ndarray and its views have gone, or on failure.
const char* mstore_pdl_wrap(struct sv* out, const struct mstore_ndarray* layout, void* owner);
void mstore_pdl_release(void* owner);

/// Makes `out` a view of an ndarray from `mstore_pdl_wrap`. Of `layout`, only dimensions and strides count.
const char* mstore_pdl_view(struct sv* out, struct sv* parent, int64_t offset,
                            const struct mstore_ndarray* layout);

#ifdef __cplusplus
}
#endif
