from omnizoo.testing import check_plugin, compare_with_pack


def test_it_keeps_the_contract():
    check_plugin("llava-pack/model")


def test_it_matches_transformers():
    print(compare_with_pack("llava-pack"))
