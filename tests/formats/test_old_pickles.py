import pickle

import pytest

from rangefetch.parsers import npy, tar, tar_index


@pytest.mark.parametrize("kind", [npy.Layout, tar.Defect, tar.Flaw, tar.Kind, tar.Member, tar_index.TarIndex])
def test_a_class_is_found_where_the_release_s_pickles_name_it(kind):
    module = kind.__module__.replace("parsers", "formats")
    assert pickle.loads(f"c{module}\n{kind.__name__}\n.".encode()) is kind
