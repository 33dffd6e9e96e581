// The kernels, written once over the wrappers of whichever simd/ file includes this.
#pragma once

#include "kernels/attend.h"
#include "kernels/elementwise.h"
#include "kernels/multiply.h"
#include "kernels/quantize.h"

namespace firstword {
namespace {

constexpr Kernels vectorized_kernels(const char* name) {
    return {name,        kWidestTile,    kTilePanels, quantize_int8, multiply,  attend,
            sum_squares, quantize_int16, gate,        largest,       mass_above};
}

}  // namespace
}  // namespace firstword
