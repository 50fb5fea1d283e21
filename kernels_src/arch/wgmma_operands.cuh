// The operand lists of wgmma. Inline assembly cannot loop over operands, so each width extends the one
// before.
#pragma once

// clang-format off
#define SGB_NAMES_8 "%0, %1, %2, %3"
#define SGB_NAMES_16 SGB_NAMES_8 ", %4, %5, %6, %7"
#define SGB_NAMES_24 SGB_NAMES_16 ", %8, %9, %10, %11"
#define SGB_NAMES_32 SGB_NAMES_24 ", %12, %13, %14, %15"
#define SGB_NAMES_40 SGB_NAMES_32 ", %16, %17, %18, %19"
#define SGB_NAMES_48 SGB_NAMES_40 ", %20, %21, %22, %23"
#define SGB_NAMES_56 SGB_NAMES_48 ", %24, %25, %26, %27"
#define SGB_NAMES_64 SGB_NAMES_56 ", %28, %29, %30, %31"
#define SGB_NAMES_72 SGB_NAMES_64 ", %32, %33, %34, %35"
#define SGB_NAMES_80 SGB_NAMES_72 ", %36, %37, %38, %39"
#define SGB_NAMES_88 SGB_NAMES_80 ", %40, %41, %42, %43"
#define SGB_NAMES_96 SGB_NAMES_88 ", %44, %45, %46, %47"
#define SGB_NAMES_104 SGB_NAMES_96 ", %48, %49, %50, %51"
#define SGB_NAMES_112 SGB_NAMES_104 ", %52, %53, %54, %55"
#define SGB_NAMES_120 SGB_NAMES_112 ", %56, %57, %58, %59"
#define SGB_NAMES_128 SGB_NAMES_120 ", %60, %61, %62, %63"
#define SGB_NAMES_136 SGB_NAMES_128 ", %64, %65, %66, %67"
#define SGB_NAMES_144 SGB_NAMES_136 ", %68, %69, %70, %71"
#define SGB_NAMES_152 SGB_NAMES_144 ", %72, %73, %74, %75"
#define SGB_NAMES_160 SGB_NAMES_152 ", %76, %77, %78, %79"
#define SGB_NAMES_168 SGB_NAMES_160 ", %80, %81, %82, %83"
#define SGB_NAMES_176 SGB_NAMES_168 ", %84, %85, %86, %87"
#define SGB_NAMES_184 SGB_NAMES_176 ", %88, %89, %90, %91"
#define SGB_NAMES_192 SGB_NAMES_184 ", %92, %93, %94, %95"
#define SGB_NAMES_200 SGB_NAMES_192 ", %96, %97, %98, %99"
#define SGB_NAMES_208 SGB_NAMES_200 ", %100, %101, %102, %103"
#define SGB_NAMES_216 SGB_NAMES_208 ", %104, %105, %106, %107"
#define SGB_NAMES_224 SGB_NAMES_216 ", %108, %109, %110, %111"
#define SGB_NAMES_232 SGB_NAMES_224 ", %112, %113, %114, %115"
#define SGB_NAMES_240 SGB_NAMES_232 ", %116, %117, %118, %119"
#define SGB_NAMES_248 SGB_NAMES_240 ", %120, %121, %122, %123"
#define SGB_NAMES_256 SGB_NAMES_248 ", %124, %125, %126, %127"

#define SGB_FOUR(how, i) how(d[i]), how(d[(i) + 1]), how(d[(i) + 2]), how(d[(i) + 3])
#define SGB_BINDS_8(how) SGB_FOUR(how, 0)
#define SGB_BINDS_16(how) SGB_BINDS_8(how), SGB_FOUR(how, 4)
#define SGB_BINDS_24(how) SGB_BINDS_16(how), SGB_FOUR(how, 8)
#define SGB_BINDS_32(how) SGB_BINDS_24(how), SGB_FOUR(how, 12)
#define SGB_BINDS_40(how) SGB_BINDS_32(how), SGB_FOUR(how, 16)
#define SGB_BINDS_48(how) SGB_BINDS_40(how), SGB_FOUR(how, 20)
#define SGB_BINDS_56(how) SGB_BINDS_48(how), SGB_FOUR(how, 24)
#define SGB_BINDS_64(how) SGB_BINDS_56(how), SGB_FOUR(how, 28)
#define SGB_BINDS_72(how) SGB_BINDS_64(how), SGB_FOUR(how, 32)
#define SGB_BINDS_80(how) SGB_BINDS_72(how), SGB_FOUR(how, 36)
#define SGB_BINDS_88(how) SGB_BINDS_80(how), SGB_FOUR(how, 40)
#define SGB_BINDS_96(how) SGB_BINDS_88(how), SGB_FOUR(how, 44)
#define SGB_BINDS_104(how) SGB_BINDS_96(how), SGB_FOUR(how, 48)
#define SGB_BINDS_112(how) SGB_BINDS_104(how), SGB_FOUR(how, 52)
#define SGB_BINDS_120(how) SGB_BINDS_112(how), SGB_FOUR(how, 56)
#define SGB_BINDS_128(how) SGB_BINDS_120(how), SGB_FOUR(how, 60)
#define SGB_BINDS_136(how) SGB_BINDS_128(how), SGB_FOUR(how, 64)
#define SGB_BINDS_144(how) SGB_BINDS_136(how), SGB_FOUR(how, 68)
#define SGB_BINDS_152(how) SGB_BINDS_144(how), SGB_FOUR(how, 72)
#define SGB_BINDS_160(how) SGB_BINDS_152(how), SGB_FOUR(how, 76)
#define SGB_BINDS_168(how) SGB_BINDS_160(how), SGB_FOUR(how, 80)
#define SGB_BINDS_176(how) SGB_BINDS_168(how), SGB_FOUR(how, 84)
#define SGB_BINDS_184(how) SGB_BINDS_176(how), SGB_FOUR(how, 88)
#define SGB_BINDS_192(how) SGB_BINDS_184(how), SGB_FOUR(how, 92)
#define SGB_BINDS_200(how) SGB_BINDS_192(how), SGB_FOUR(how, 96)
#define SGB_BINDS_208(how) SGB_BINDS_200(how), SGB_FOUR(how, 100)
#define SGB_BINDS_216(how) SGB_BINDS_208(how), SGB_FOUR(how, 104)
#define SGB_BINDS_224(how) SGB_BINDS_216(how), SGB_FOUR(how, 108)
#define SGB_BINDS_232(how) SGB_BINDS_224(how), SGB_FOUR(how, 112)
#define SGB_BINDS_240(how) SGB_BINDS_232(how), SGB_FOUR(how, 116)
#define SGB_BINDS_248(how) SGB_BINDS_240(how), SGB_FOUR(how, 120)
#define SGB_BINDS_256(how) SGB_BINDS_248(how), SGB_FOUR(how, 124)

// Each width, and the numbers of the seven operands that follow its accumulators.
#define SGB_WGMMA_WIDTHS(X) \
    X(8, 4, 5, 6, 7, 8, 9, 10) \
    X(16, 8, 9, 10, 11, 12, 13, 14) \
    X(24, 12, 13, 14, 15, 16, 17, 18) \
    X(32, 16, 17, 18, 19, 20, 21, 22) \
    X(40, 20, 21, 22, 23, 24, 25, 26) \
    X(48, 24, 25, 26, 27, 28, 29, 30) \
    X(56, 28, 29, 30, 31, 32, 33, 34) \
    X(64, 32, 33, 34, 35, 36, 37, 38) \
    X(72, 36, 37, 38, 39, 40, 41, 42) \
    X(80, 40, 41, 42, 43, 44, 45, 46) \
    X(88, 44, 45, 46, 47, 48, 49, 50) \
    X(96, 48, 49, 50, 51, 52, 53, 54) \
    X(104, 52, 53, 54, 55, 56, 57, 58) \
    X(112, 56, 57, 58, 59, 60, 61, 62) \
    X(120, 60, 61, 62, 63, 64, 65, 66) \
    X(128, 64, 65, 66, 67, 68, 69, 70) \
    X(136, 68, 69, 70, 71, 72, 73, 74) \
    X(144, 72, 73, 74, 75, 76, 77, 78) \
    X(152, 76, 77, 78, 79, 80, 81, 82) \
    X(160, 80, 81, 82, 83, 84, 85, 86) \
    X(168, 84, 85, 86, 87, 88, 89, 90) \
    X(176, 88, 89, 90, 91, 92, 93, 94) \
    X(184, 92, 93, 94, 95, 96, 97, 98) \
    X(192, 96, 97, 98, 99, 100, 101, 102) \
    X(200, 100, 101, 102, 103, 104, 105, 106) \
    X(208, 104, 105, 106, 107, 108, 109, 110) \
    X(216, 108, 109, 110, 111, 112, 113, 114) \
    X(224, 112, 113, 114, 115, 116, 117, 118) \
    X(232, 116, 117, 118, 119, 120, 121, 122) \
    X(240, 120, 121, 122, 123, 124, 125, 126) \
    X(248, 124, 125, 126, 127, 128, 129, 130) \
    X(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
