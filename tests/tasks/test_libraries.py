from kernelwright.tasks.libraries import libraries_digest

CANDIDATE = "import torch\nimport not_installed\n\ndef run():\n    from own_kernels.fast import relu\n"


def test_the_digest_follows_a_library_its_kernels_and_what_it_imports(write, monkeypatch):
    monkeypatch.syspath_prepend(write("home/own_tiles.py", "TILE = 8\n").parent)
    write("home/own_kernels/__init__.py", "raise SystemExit('it must not be imported')\n")
    digests = [libraries_digest([CANDIDATE, "not Python ("])]
    for name, text in [
        ("own_kernels/fast.py", "import own_tiles\n"),
        ("own_kernels/csrc/relu.cu", "// a kernel\n"),
        ("own_tiles.py", "TILE = 16\n"),
    ]:
        write(f"home/{name}", text)
        digests.append(libraries_digest([CANDIDATE]))
    assert len(set(digests)) == 4
    write("home/own_kernels/notes.txt", "no code")
    write("home/own_kernels/__pycache__/fast.cpython-311.pyc", "")
    assert libraries_digest([CANDIDATE]) == digests[-1]
