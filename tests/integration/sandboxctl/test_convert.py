from tests.unit.sandboxctl.test_convert import OLD, convert


async def test_the_api_server_accepts_the_result(env):
    assert len(await env.apply(convert(OLD).stdout)) == 8
