"""The page in Chromium, served by live daemons."""

import re
import signal
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from harness.support import eventually
from kvpool.protocol.notices import STOOD_DOWN, clear_notice, leave_notice
from kvpool_cli.local.fleet import Fleet
from tests.monitoring.browser import chromium
from tests.monitoring.engines import attach, capped_sidecar, load, outrun_write_rate, save, share

MARKUP = '<img src=x onerror="document.title=1"> &amp; <b>é</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
        assert errors == []


@pytest.fixture(scope="class")
def pool():
    with Fleet() as fleet:
        metaserver = fleet.metaserver()
        a, b = fleet.sidecar("--name", "a", "--role", "decode"), fleet.sidecar("--name", "b", "--role", "prefill")
        fleet.wait_ready()
        with attach(a) as saver, attach(b) as loader:
            share(metaserver, saver, loader)
            yield SimpleNamespace(metaserver=metaserver, sidecar=b)


def expect_table(table, rows):
    expect(table.locator("th, td")).to_have_text([cell for row in rows for cell in row])


class TestPoolAtRest:
    def test_the_metaserver_shows_classes_redundancy_and_hits(self, page, pool):
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#summary")).to_have_text("2 members · policy two-class")
        expect_table(
            page.locator("#rows"),
            [
                ("a", "decode", "tcp", "", "640 KiB", "0 B", "63.9 MiB", "100.0%"),
                ("b", "prefill", "tcp", "", "0 B", "256 KiB", "63.9 MiB", "80.0%"),
            ],
        )
        expect_table(
            page.locator("#redundancy"),
            [
                ("1 owner", "", "6", "60.0%"),
                ("2 owners", "", "4", "40.0%"),
                ("3 owners", "", "0", "0.0%"),
                ("4+ owners", "", "0", "0.0%"),
            ],
        )
        expect_table(
            page.locator("#hits"), [("Local hits", "3", "37.5%"), ("Peer hits", "4", "50.0%"), ("Misses", "1", "12.5%")]
        )
        expect(page.locator(".headline b")).to_have_text(["896 KiB", "1.40", "87.5%", "7"])
        expect(page.locator("#work .headline")).to_have_text("7 blocks not computed")
        whole, peer = (page.locator(part).bounding_box()["width"] for part in ("#hits .bar", "#hits .bar .peer"))
        assert peer == pytest.approx(whole / 2, abs=1)
        expect(page.locator("#troubles")).to_be_hidden()
        expect(page.locator("main")).not_to_contain_text(re.compile("disk", re.IGNORECASE), use_inner_text=True)

    def test_a_pool_that_would_gain_by_a_disk_is_told_the_smallest_that_does(self, page, pool):
        gains = [{"memoryFactor": factor, "hitRate": rate} for factor, rate in {4: 0.9, 16: 0.97, 64: 0.98}.items()]
        sizing = eventually(lambda: (found := pool.metaserver.get("/v1/sizing"))["blocks"] == 8 and found)
        page.route("**/v1/sizing", lambda route: route.fulfill(json=sizing | {"newDiskPoints": gains}))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#sizing")).to_contain_text("disks of 16 times the memory, one cache would hit 97.0%.")

    def test_the_metaserver_draws_the_sizing_curve_and_times_loads_and_fetches(self, page, pool):
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#sizing .rate")).to_have_text(["87.5%"] * 6)
        expect(page.locator("#sizing .factor").nth(1)).to_contain_text("(now)")
        expect(page.locator("#sizing > p")).to_contain_text("half the memory would do")
        timed = re.compile(r"\d m?s$")
        expect(page.locator("#work td")).to_have_text(["2", timed, timed, "1", timed, timed])

    def test_tokens_and_times_add_up_over_the_members(self, page, pool):
        members = pool.metaserver.get("/v1/members")
        times = [{"seconds": 0.5, "counts": {"0.005": 98}}, {"seconds": 1.5, "counts": {"1.0": 1, "0.25": 1}}]
        for member, loads in zip(members, times, strict=True):
            member["stats"] |= {"loadedTokens": 1500, "loadTimes": loads, "fetchTimes": {"seconds": 0, "counts": {}}}
        page.route("**/v1/members", lambda route: route.fulfill(json=members))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#work .headline")).to_have_text("3,000 tokens not computed")
        expect(page.locator("#work td").nth(2)).to_have_text(re.compile(r"^. 250 ms$"))
        expect(page.locator("#work td")).to_contain_text(["100", "20 ms", "250 ms", "0"])

    def test_a_sidecar_shows_its_own(self, page, pool):
        page.goto(f"http://{pool.sidecar.admin}/")

        expect(page.locator("#summary")).to_have_text("b · policy two-class")
        expect(page.locator(".headline b")).to_have_text(["256 KiB", "80.0%", "4"])
        expect(page.locator("#pod dd")).to_have_text(["prefill", "1", "tcp", "connected", "64 KiB", "model"])
        expect(page.locator("#members")).to_be_hidden()

    @pytest.mark.parametrize("daemon", ["metaserver", "sidecar"])
    def test_under_a_proxys_path_it_asks_for_nothing_else(self, page, pool, daemon):
        root = f"http://{getattr(pool, daemon).admin}/"
        proxy, strays = f"{root}api/v1/namespaces/serving/pods/chat:7470/proxy/", []

        def forward(route):
            if route.request.url.startswith(proxy):
                route.continue_(url=route.request.url.replace(proxy, root))
            else:
                strays.append(route.request.url)
                route.abort()

        page.route("**", forward)
        page.goto(proxy)

        expect(page.locator("#hits")).to_be_visible()
        links = page.locator("a").evaluate_all("links => links.map(link => link.href)")
        assert (strays, links) == ([], [f"{proxy}metrics", f"{proxy}openapi.json"])

    def test_among_500_members_faults_come_first_and_one_can_be_found(self, page, pool):
        real = pool.metaserver.get("/v1/members")[0] | {"fingerprintParts": {"model": "llama", "dtype": "bf16"}}
        members = [real | {"name": f"chat-decode-7c9d5b8f6d-{number:05}"} for number in range(500)]
        members[300] |= {"fingerprint": "other", "fingerprintParts": {"model": "llama", "dtype": "fp8"}}
        for member in members[400:]:
            member["unreachablePeers"] = ["far-away"]
        page.route("**/v1/members", lambda route: route.fulfill(json=members))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#rows tr")).to_have_count(500)
        expect(page.locator("#troubles li")).to_have_text(
            [re.compile(r"00300Shares nothing .* dtype is fp8, not bf16\."), re.compile("and 97 more.*far-away")]
        )
        expect(page.locator("#rows th").first).to_contain_text("00300")
        expect(page.locator("#hits")).to_be_in_viewport(ratio=1)
        page.get_by_role("searchbox").fill(" 00123 ")
        expect(page.locator("#rows th")).to_have_text(["chat-decode-7c9d5b8f6d-00123"])

    def test_engines_of_an_earlier_release_are_called_an_upgrade_even_as_the_majority(self, page, pool):
        real = pool.metaserver.get("/v1/members")[0]
        members = [
            real | {"name": name, "fingerprint": f"f{n}", "fingerprintParts": {"versions": f"vLLM 0.35.0, format {n}"}}
            for name, n in (("old-a", 1), ("old-b", 1), ("new", 2))
        ]
        page.route("**/v1/members", lambda route: route.fulfill(json=members))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#troubles li")).to_have_text([re.compile("^old-a, old-bStarted .* finish the upgrade")])

    def test_two_releases_of_vllm_are_called_an_upgrade_and_compared_apart(self, page, pool):
        real = pool.metaserver.get("/v1/members")[0]
        engines = [("a", "0.31.0", "bf16"), ("b", "0.31.0", "bf16"), ("odd", "0.31.0", "fp8"), ("new", "0.36.0", "fp8")]
        members = [
            real
            | {"name": name, "fingerprint": release + dtype}
            | {"fingerprintParts": {"versions": f"vLLM {release}, format 2", "dtype": dtype}}
            for name, release, dtype in engines
        ]
        page.route("**/v1/members", lambda route: route.fulfill(json=members))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#upgrade")).to_contain_text(re.compile("from 0.31.0 to 0.36.0.*3 pods on 0.31.0"))
        expect(page.locator("#troubles li")).to_have_text([re.compile("^oddShares nothing with a: dtype is fp8")])

        del members[2:]
        expect(page.locator("#upgrade")).to_be_hidden()

    def test_a_member_that_is_leaving_shows_how_far_it_is_and_needs_no_attention(self, page, pool):
        members = pool.metaserver.get("/v1/members")
        members[0] |= {"engines": 0, "handOver": {"handedOver": 1200, "lost": 30, "finished": False}}
        page.route("**/v1/members", lambda route: route.fulfill(json=members))
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#rows th")).to_have_text(["a leaving: 1,200 blocks handed over, 30 to go", "b"])
        expect(page.locator("#troubles")).to_be_hidden()

        members[0]["handOver"]["onDisk"] = 7
        expect(page.locator("#rows th").first).to_contain_text("handed over, 7 on its disk, 30 to go")

    def test_slots_that_are_being_written_count_towards_the_size(self, page, pool):
        busy = pool.sidecar.get("/v1/status") | {"freeBlocks": 0}
        page.route("**/v1/status", lambda route: route.fulfill(json=busy))
        page.goto(f"http://{pool.sidecar.admin}/")

        expect(page.locator("#memory .headline")).to_have_text("256 KiB in use of 63.9 MiB")

    def test_it_fits_a_phone(self, page, pool):
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"http://{pool.metaserver.admin}/")

        expect(page.locator("#rows tr")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_disk_shows_its_fill_its_hits_its_writes_and_what_its_write_rate_costs(page, fleet, tmp_path):
    metaserver, sidecar = fleet.metaserver(), capped_sidecar(fleet, tmp_path)
    fleet.sidecar("--name", "plain")
    fleet.wait_ready()
    page.set_viewport_size({"width": 360, "height": 700})
    with attach(sidecar) as engine:
        outrun_write_rate(engine)
        disk = sidecar.get("/v1/classes")["disk"]
        fill = f"{disk['blocks'] / disk['capacityBlocks']:.1%}"
        for daemon in (sidecar, metaserver):
            page.goto(f"http://{daemon.admin}/")

            expect_table(
                page.locator("#disk"), [("Blocks held", str(disk["blocks"]), fill), ("Disk hits", "10", "25.0%")]
            )
            expect(page.locator("#disk-writes .headline")).to_have_text(re.compile(r"^[1-9].*iB/s written$"))
            expect(page.locator("#disk-writes tr")).to_have_text(
                [
                    "Limit (writeRate)50 B/s",
                    re.compile("^Drive writes a day[1-9]"),
                    f"Blocks written{disk['blocks']}",
                    re.compile("^Held back"),
                ]
            )
            expect(page.locator("#troubles li").first).to_contain_text(re.compile("^capped.*writeRate"))
            assert page.evaluate("document.documentElement.scrollWidth") == 360

        expect(page.locator("#sizing .costly")).to_contain_text("50% where the disks allow 100%, because writeRate")
        expect(page.get_by_label("Hit rate by disk").locator(".rate")).to_have_text(["25.0%"] + ["100.0%"] * 5)
        expect(page.locator("#rows td:nth-last-child(2)")).to_have_text([fill, "\N{EN DASH}"])


def test_it_follows_the_pool_and_says_when_the_daemon_is_silent(page, fleet):
    metaserver = fleet.metaserver()
    fleet.wait_ready()
    page.goto(f"http://{metaserver.admin}/")
    expect(page.locator("#troubles")).to_contain_text("No sidecar has joined")
    expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|Infinity"))

    sidecar = fleet.sidecar()
    fleet.wait_ready()
    expect(page.locator("#troubles")).to_contain_text("No engine is attached")
    with attach(sidecar) as engine:
        save(engine, "prompt", 5)
        load(engine, "prompt", 10)
        expect(page.locator(".headline b")).to_have_text(["320 KiB", "1.00", "50.0%", "5"])
        expect(page.locator("#troubles")).to_be_hidden()
        expect(page.locator("#history .local:visible")).to_have_count(1)

        psutil.Process(metaserver.pid).send_signal(signal.SIGSTOP)
        expect(page.get_by_role("alert")).to_contain_text(re.compile("metaserver does not answer.*figures below are"))
        psutil.Process(metaserver.pid).send_signal(signal.SIGCONT)
        expect(page.get_by_role("alert")).to_be_hidden()

        metaserver.kill()
        expect(page.get_by_role("alert")).to_be_visible()
        page.goto(f"http://{sidecar.admin}/")
        expect(page.locator("#pod")).to_contain_text("not connected, so local hits only")


def test_names_fingerprints_and_notices_stay_text(page, fleet):
    metaserver, sidecar = fleet.metaserver(), fleet.sidecar("--name", MARKUP)
    fleet.wait_ready()
    leave_notice(sidecar.socket, STOOD_DOWN, f"Remove {MARKUP}.")

    for daemon in (metaserver, sidecar):
        page.goto(f"http://{daemon.admin}/")
        expect(page.locator("#troubles li > *")).to_have_text([MARKUP, f"Remove {MARKUP}."])
        expect(page.locator("#rows th")).to_have_text(f"⚠ {MARKUP}")
        expect(page.locator("img")).to_have_count(0)

    clear_notice(sidecar.socket, STOOD_DOWN)
    with attach(sidecar, MARKUP):
        expect(page.locator("#pod dd").last).to_have_text(MARKUP)
        expect(page.locator("#troubles")).to_be_hidden()


def test_one_sidecar_says_that_it_is_leaving_and_the_other_what_it_took_over(page, fleet, tmp_path):
    fleet.metaserver()
    giver, taker = fleet.sidecar("--leave-file", str(tmp_path / "leave")), fleet.sidecar()
    fleet.wait_ready()
    with attach(giver) as engine:
        save(engine, "prompt", 5)
    page.goto(f"http://{giver.admin}/")

    (tmp_path / "leave").touch()

    expect(page.locator("#pod")).to_contain_text(re.compile("Leaving5 blocks handed over, 0 (to go|lost)"))
    expect(page.locator("#troubles")).to_be_hidden()
    page.goto(f"http://{taker.admin}/")
    expect(page.locator("#memory")).to_contain_text("Took over 5 blocks from pods that left.")
