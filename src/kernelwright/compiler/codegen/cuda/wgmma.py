"""Tensor-core instructions as inline PTX."""


def wgmma_helper(kind: str, columns: int) -> str:
    """One tensor-core instruction: sums (+)= 64 rows by `columns`, over two units."""
    count = columns // 2
    types = kind.replace("_", ".") if "_" in kind else f"{kind}.{kind}"  # the two of fp8 may differ
    depth = 32 if "_" in kind else 8 if kind == "tf32" else 16
    shape = f"m64n{columns}k{depth}.f32.{types}"
    registers, sums = (", ".join(form.format(at) for at in range(count)) for form in ("%{}", '"+f"(s[{}])'))
    flags = "" if depth != 16 else f", %{count + 3}, %{count + 4}"
    return f"""template <int TransposedA = 0, int TransposedB = 0>
INLINE void multiply_{kind}(float (&s)[{count}], unsigned long a, unsigned long b, int adds) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; wgmma.mma_async.sync.aligned.{shape} "
                 "{{{registers}}}, %{count}, %{count + 1}, p, 1, 1{flags}; }}"
                 : {sums}
                 : "l"(a), "l"(b), "r"(adds), "n"(TransposedA), "n"(TransposedB));
}}"""
