"""Triton's launchers are C modules that all have one name."""

from kernelwright.compiler.codegen.triton.launchers import keep_launchers_apart

MODULE = """#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_launcher(void) {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "launch", NUMBER);
    return module;
}
"""


def test_loading_one_again_leaves_the_others_as_they_are(monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    keep_launchers_apart()
    loaded = [compile_module_from_src(MODULE.replace("NUMBER", number), "launcher") for number in "1212"]
    assert [each.launch for each in loaded] == [1, 2, 1, 2]
