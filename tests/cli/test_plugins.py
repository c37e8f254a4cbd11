from omnizoo.plugin import register_plugin


def test_installed_plugins_are_listed_and_a_broken_one_is_explained(command):
    register_plugin("broken", object())
    try:
        result = command("plugins")
    finally:
        register_plugin("broken", None)
    assert result.status == 0
    assert "broken (registered)\n  skipped: AttributeError" in result.stdout
    assert "(omnizoo-smolvlm " in result.stdout and "Qwen2-VL" in result.stdout
