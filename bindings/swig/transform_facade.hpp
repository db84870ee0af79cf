#pragma once

#ifndef SWIG
#include "facade.hpp"
#endif

#ifdef SWIG
// clang-format off
%newobject compact;
%newobject zeros_like;
%newobject quantize;
%newobject dequantize;
// clang-format on
#endif

namespace mstore {
namespace facade {

Tree* compact(const Value& tree);
Tree* zeros_like(const Value& tree);
Tree* quantize(const Value& tensor);
Tree* dequantize(const Value& composite);

}  // namespace facade
}  // namespace mstore
